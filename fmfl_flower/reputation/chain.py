"""Reputation records on an EVM chain. Needs the `chain` extra.

Each record becomes the code of a contract that does nothing. A contract's address follows from its
sender and their count of transactions, so anyone who knows the account can list all its records,
in order, from any node. There is nothing to compile or deploy first, and nothing can be altered.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from eth_account import Account
from eth_account.messages import encode_defunct
from eth_account.signers.local import LocalAccount
from eth_utils import ValidationError
from hexbytes import HexBytes
from web3 import HTTPProvider, Web3
from web3.exceptions import Web3Exception, Web3RPCError
from web3.types import Nonce, TxParams, Wei
from web3.utils import get_create_address

from fmfl_flower.errors import FmflError
from fmfl_flower.reputation.records import TaskRecord

MARK = b"\x00fmfl1"  # STOP, so that the code cannot run, and then the format's version
ANSWER_SECONDS = 10
MINING_SECONDS = 120
REPLACEMENT_RAISE = 1.125  # as in web3's own replace_transaction
MOST_RAISES = 12  # so that a bid stays within about four times the going price


class ChainUnavailable(Exception):
    """The chain cannot be read or written just now."""


class Chain:
    def __init__(self, web3: Web3, account: LocalAccount) -> None:
        self._eth = web3.eth
        self._account = account

    @classmethod
    def at(cls, rpc: str, key_file: Path) -> "Chain":
        try:
            account = Account.from_key(key_file.read_text(encoding="utf-8-sig").strip())
        except (ValueError, ValidationError):
            raise FmflError(f"{key_file} must hold a private key of 64 hex digits") from None
        provider = HTTPProvider(
            rpc, request_kwargs={"timeout": ANSWER_SECONDS}, exception_retry_configuration=None
        )
        return cls(Web3(provider), account)

    def signed(self, record: TaskRecord) -> TaskRecord:
        signing = self._account.sign_message(encode_defunct(record.signed_bytes))
        return record.model_copy(update={"signature": bytes(signing.signature).hex()})

    def vouches_for(self, record: TaskRecord) -> bool:
        """Whether this account signed the record. It needs no connection."""
        # Signing is deterministic (RFC 6979), so a genuine record signs to itself.
        return self.signed(record) == record

    def records(self) -> list[TaskRecord]:
        sender = self._account.address
        with _reaching():
            sent = self._eth.get_transaction_count(sender)
            codes = [self._eth.get_code(get_create_address(sender, Nonce(n))) for n in range(sent)]
            return [
                TaskRecord.model_validate_json(zlib.decompress(code[len(MARK) :]))
                for code in codes
                if code.startswith(MARK)
            ]

    def publish(self, record: TaskRecord) -> None:
        code = MARK + zlib.compress(record.model_dump_json().encode(), level=9)
        sender = self._account.address
        with _reaching():
            # PUSH2 length DUP1 PUSH1 12 PUSH1 0 CODECOPY PUSH1 0 RETURN deploys what follows.
            creation = bytes.fromhex(f"61{len(code):04x}80600c6000396000f3") + code
            gas = self._eth.estimate_gas({"from": sender, "data": creation})
            sent = self._send({"from": sender, "data": creation, "gas": gas})
            if not self._eth.wait_for_transaction_receipt(sent, MINING_SECONDS)["status"]:
                raise ChainUnavailable("it rejected the transaction")

    def _send(self, transaction: TxParams) -> HexBytes:
        """Send it in the place of any attempt that is stuck, which a node allows if it pays more.

        The stuck one may be an earlier run's, at a price that is not known, so bids are raised
        step by step until the node takes one.
        """
        sender = self._account.address
        # Counting only what is mined makes a retry replace a stuck attempt, not repeat it.
        nonce = self._eth.get_transaction_count(sender)
        stuck = self._eth.get_transaction_count(sender, "pending") > nonce
        transaction |= {"nonce": nonce, "chainId": self._eth.chain_id}

        def send_at(price: int) -> HexBytes:
            priced: Any = transaction | {"gasPrice": Wei(price)}
            signed = self._account.sign_transaction(priced)
            return self._eth.send_raw_transaction(signed.raw_transaction)

        market = self._eth.gas_price
        steps = range(1, MOST_RAISES + 1) if stuck else [0]
        *lower, highest = (math.ceil(market * REPLACEMENT_RAISE**step) for step in steps)
        for price in lower:
            with suppress(Web3RPCError):
                return send_at(price)
        return send_at(highest)


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except Web3RPCError as error:
        raise ChainUnavailable(f"it refused: {error.message}") from None
    except (OSError, ValueError, Web3Exception, zlib.error) as error:
        # Only the kind of error: its text may quote the address, with an access token in it.
        raise ChainUnavailable(type(error).__name__) from None
