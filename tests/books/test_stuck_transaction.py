"""A node replaces a waiting transaction only for one that pays at least a tenth more."""

import pytest
import rlp

from fmfl_flower.reputation.chain import Chain, ChainUnavailable
from fmfl_flower.reputation.records import TaskRecord
from fmfl_flower.study.testchain import local_chain


@pytest.mark.parametrize(("stuck_at", "replaced"), [(1, True), (2, True), (10, False)])
def test_a_retry_outbids_a_stuck_transaction_within_bounds(
    tmp_path, monkeypatch, stuck_at, replaced
):
    with local_chain() as node:
        market, answer = node.web3.eth.gas_price, node.web3.manager.request_blocking

        def with_one_waiting(method, params, *rest):
            if method == "eth_getTransactionCount" and params[1] == "pending":
                return 1
            if method == "eth_sendRawTransaction":
                _, price, *_ = rlp.decode(bytes.fromhex(params[0][2:]))
                if int.from_bytes(price) < 1.1 * stuck_at * market:
                    raise ValueError("replacement transaction underpriced")
            return answer(method, params, *rest)

        monkeypatch.setattr(node.web3.manager, "request_blocking", with_one_waiting)
        settings = node.settings(tmp_path / "store.json")
        chain, record = Chain.at(settings.rpc, settings.key_file), TaskRecord(task="t", scores={})
        if replaced:
            chain.publish(record)
        else:
            with pytest.raises(ChainUnavailable, match="underpriced"):
                chain.publish(record)
        assert chain.records() == [record] * replaced
