"""The rules that honest books keep.

`silo` follows one silo's lines, `by_value` its charges and bills under a list price, `per_round`
its charges under a price per round, and `quotes` the figures behind each built-in mechanism's
offers. All but `QuoteRules.check_round` look at one silo alone, so a silo can apply them to its
own extract.
"""
