"""The buyers' market: the server buys training from the silos."""

from fmfl_flower.mechanism.auction.mechanism import Auction, AuctionTerms, CompleteAuction

__all__ = ["Auction", "AuctionTerms", "CompleteAuction"]
