"""The built-in mechanisms by name. Each is imported only when it is asked for."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name

from fmfl_flower.mechanism.protocol import Mechanism

_PLACES = {
    "verified": "verified:Verified",
    "stackelberg": "stackelberg:Stackelberg",
    "paper": "paper:Paper",
    "fedavg": "fedavg:FedAvg",
    "auction": "auction:Auction",
    "auction-complete": "auction:CompleteAuction",
    "price-first": "baselines.fixed_job:PriceFirst",
    "randomized-auction": "baselines.fixed_job:RandomizedAuction",
    "repeated-game": "baselines.repeated_game:RepeatedGame",
    "public-goods": "baselines.public_goods:PublicGoods",
    "contract": "baselines.contract:Contract",
}


class _Registry(Mapping[str, type[Mechanism]]):
    def __getitem__(self, name: str) -> type[Mechanism]:
        return resolve_name(f"{__package__}.{_PLACES[name]}")

    def __contains__(self, name: object) -> bool:
        return name in _PLACES

    def __iter__(self) -> Iterator[str]:
        return iter(_PLACES)

    def __len__(self) -> int:
        return len(_PLACES)


BUILT_IN: Mapping[str, type[Mechanism]] = _Registry()
