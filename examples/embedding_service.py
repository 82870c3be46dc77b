"""An HTTP service of sentence embeddings, for requests of any size, from one build of MiniLM.

Build once, where dispatch-profiler[onnx] and huggingface_hub are installed:

    hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir .
    dispatch-profiler tune-model onnx/model.onnx --output-dir=minilm --cpu-arch=avx2,avx512 \\
        --dim batch_size=1..8 --dim sequence_length=1..512

The server needs only the wheel of `make runtime`, and `tokenizers` if it is to take text:

    python embedding_service.py minilm --tokenizer tokenizer.json --workers 4
    curl localhost:8000 -d '{"texts": ["A cat sat.", "It is raining."]}'
    curl localhost:8000 -d '{"input_ids": [[101, 7592, 102]]}'
"""

import argparse
import json
import os
import signal
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

try:
    from profiler_runtime import LoadedModel, ProfilerError, load
except ModuleNotFoundError:
    from profiler import LoadedModel, ProfilerError, load

LARGEST_BODY_BYTES, LONGEST_TEXT = 1 << 20, 512


def embed(model: LoadedModel, rows: list[list[int]]) -> np.ndarray:
    """The model itself refuses a bad id, and a batch that is too large or too long."""
    lengths = np.array([len(row) for row in rows])
    ids = np.array([[*row, *[0] * (lengths.max() - len(row))] for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros(mask.shape, int)}
    totals = (model.run(feed)["last_hidden_state"] * mask[..., None]).sum(1)
    return totals / np.linalg.norm(totals, axis=1, keepdims=True)


def token_rows(request: object, tokenizer) -> list[list[int]]:
    match request:
        case {"texts": [_, *_] as texts} if tokenizer and all(type(t) is str for t in texts):
            return [each.ids for each in tokenizer.encode_batch(texts)]
        case {"input_ids": [_, *_] as rows} if all(type(row) is list and row for row in rows):
            # ONNX would count a negative id from the end of the vocabulary.
            if all(type(token) is int and token >= 0 for row in rows for token in row):
                return rows
    raise ValueError('send "input_ids" as lists of token ids, or "texts" if there is a tokenizer')


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, timeout = "HTTP/1.1", True, 60

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > LARGEST_BODY_BYTES:
            self.send_error(HTTPStatus.BAD_REQUEST, "the length is missing or too large")
            return
        try:
            rows = token_rows(json.loads(self.rfile.read(int(length))), self.server.tokenizer)
            status, answer = HTTPStatus.OK, {"embeddings": embed(self.server.model, rows).tolist()}
        except (ProfilerError, ValueError, TypeError, RecursionError) as error:
            status, answer = HTTPStatus.BAD_REQUEST, {"error": str(error)}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="The output folder of tune-model.")
    parser.add_argument("--tokenizer", metavar="FILE")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="The threads of each worker.")
    options = parser.parse_args()

    server = ThreadingHTTPServer((options.host, options.port), Handler)
    # The model is loaded before the fork, so the workers share its weights.
    server.model, server.tokenizer = load(options.folder, threads=options.threads), None
    if options.tokenizer:
        from tokenizers import Tokenizer

        server.tokenizer = Tokenizer.from_file(options.tokenizer)
        server.tokenizer.enable_truncation(LONGEST_TEXT)
        server.tokenizer.no_padding()
    workers = []
    for _ in range(options.workers):
        if not (worker := os.fork()):
            server.serve_forever()
        workers.append(worker)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    print(f"Listening on port {server.server_port}", flush=True)
    try:
        worker, status = os.wait()
        workers.remove(worker)
        sys.exit(f"A worker ended with status {os.waitstatus_to_exitcode(status)}.")
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGTERM)


if __name__ == "__main__":
    main()
