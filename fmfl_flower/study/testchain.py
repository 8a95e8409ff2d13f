"""A real EVM (py-evm, through eth-tester) behind an RPC address on the loopback interface."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from fmfl_flower.errors import FmflError
from fmfl_flower.reputation import ReputationSettings


class LocalChain(HTTPServer):
    """While it is `down`, it answers every request with an error, as a node in trouble does."""

    def __init__(self) -> None:
        try:
            from eth_tester import EthereumTester, PyEVMBackend
            from web3 import EthereumTesterProvider, Web3
        except ImportError:
            raise FmflError("study.chain needs: pip install web3 'eth-tester[py-evm]'") from None
        super().__init__(("127.0.0.1", 0), _Handler)
        backend = PyEVMBackend()
        self.web3 = Web3(EthereumTesterProvider(EthereumTester(backend)))
        self.funded_key: str = backend.account_keys[0].to_hex()
        self.down = False

    def settings(self, store: Path) -> ReputationSettings:
        """Return the settings that put `store` on this chain, under an account with funds."""
        key_file = store.with_suffix(".key")
        key_file.write_text(self.funded_key)
        rpc = f"http://127.0.0.1:{self.server_port}"
        return ReputationSettings(store=store, rpc=rpc, key_file=key_file)


class _Handler(BaseHTTPRequestHandler):
    server: LocalChain

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.down:
            return self.send_error(503)
        answer: dict[str, Any] = {"jsonrpc": "2.0", "id": request["id"]}
        try:
            result = self.server.web3.manager.request_blocking(request["method"], request["params"])
            answer["result"] = _as_rpc(result)
        except Exception as error:  # a node reports every failure in the same form
            answer["error"] = {"code": -32000, "message": str(error)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())
        return None

    def log_message(self, format: str, *args: Any) -> None:
        """Keep the requests off the terminal."""


def _as_rpc(value: Any) -> Any:
    """Return a result with its numbers and bytes in hex, as JSON-RPC has them."""
    if isinstance(value, Mapping):
        return {key: _as_rpc(inner) for key, inner in value.items()}
    if isinstance(value, bytes):
        return f"0x{bytes(value).hex()}"
    return hex(value) if type(value) is int else value


@contextmanager
def local_chain() -> Iterator[LocalChain]:
    with LocalChain() as chain:
        Thread(target=chain.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield chain
        finally:
            chain.shutdown()
