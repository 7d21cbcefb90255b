"""On a host: keep asking the server at port 8000, and print a line of JSON as each request ends.

Arguments: a file of request bodies, one for each client, and a file whose existence says to stop.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

PATIENCE = 180


def ask(body):
    outcome = {"start": time.time(), "status": None, "text": "", "stream": body["stream"]}
    try:
        reply = requests.post("http://127.0.0.1:8000/v1/completions", json=body, timeout=PATIENCE)
        outcome |= {"status": reply.status_code, "text": reply.text}
    except requests.RequestException as error:
        outcome["text"] = repr(error)
    return outcome | {"end": time.time()}


def keep_asking(body, stop):
    while True:
        sys.stdout.write(json.dumps(ask(body)) + "\n")
        sys.stdout.flush()
        if stop.exists():
            return


if __name__ == "__main__":
    bodies, stop = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    with ThreadPoolExecutor(len(bodies)) as pool:
        for client in [pool.submit(keep_asking, body, stop) for body in bodies]:
            client.result()
