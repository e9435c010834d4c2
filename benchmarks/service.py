"""Search through HTTP beside bare FAISS, an approximate index, and many clients at once.

Linux only. The defaults take 5 GB of memory and 2 GB of disk.
"""

import argparse
import http.client
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import faiss
import numpy as np
import pandas as pd
from measuring import FEATSTORE, line, run, timed

import featstore

WIDTH = 256


def clustered(n_rows, n_queries):
    """Unit vectors in clusters of uneven size, 500 rows on average, and as much noise as signal.

    The queries come from the same clusters and are not among the rows.
    """
    random, n_clusters = np.random.default_rng(0), max(2, n_rows // 500)
    centres = random.standard_normal((n_clusters, WIDTH), np.float32)
    clusters = random.choice(n_clusters, n_rows + n_queries, p=random.dirichlet([2] * n_clusters))
    vectors = random.standard_normal((len(clusters), WIDTH), np.float32)
    vectors += centres[clusters]
    faiss.normalize_L2(vectors)
    return vectors[:n_rows], clusters[:n_rows], vectors[n_rows:]


@contextmanager
def served(n_rows, n_queries):
    """A new store, its server's process and port, and its rows and queries."""
    rows, clusters, queries = clustered(n_rows, n_queries)
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "s.zarr")
        labels = pd.DataFrame({"category": clusters, "part": np.arange(n_rows) % 10})
        featstore.import_features(rows, store, labels=labels)
        command = [*FEATSTORE, "serve", str(store), "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                port = int(server.stdout.readline().split()[2].rstrip("/").rpartition(":")[2])
                yield store, server, port, rows, queries
            finally:
                server.terminate()


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600))


def ask(connection, route, body=None):
    headers, data = {"Content-Type": "application/json"}, body and json.dumps(body).encode()
    connection.request("POST" if body else "GET", f"/api/{route}", data, headers)
    response = connection.getresponse()
    data = response.read()
    if response.status != 200:
        raise RuntimeError(f"{route}: {response.status} {data[:200]}")
    return data


def neighbours(connection, query, approximate=False):
    body = {"vector": query.tolist(), "approximate": approximate}
    answer = json.loads(ask(connection, "neighbours", body))
    assert answer["approximate"] == approximate
    return [found["row"] for found in answer["neighbours"]]


def spread(seconds):
    return "median {:.2f} ms, 99th percentile {:.2f} ms".format(
        *1000 * np.percentile(seconds, [50, 99])
    )


def overlap(found, exact):
    return np.mean([len(set(a) & set(b)) / 10 for a, b in zip(found, exact, strict=True)])


def exact_search(port, index, queries):
    bare, ours = [], []
    with connect(port) as connection:
        first, _ = timed(neighbours, connection, queries[0])
        for part in np.array_split(queries, 10):  # in turns, so that both meet the same machine
            bare += [timed(index.search, query[None], 10) for query in part]
            time.sleep(0.2)  # FAISS's threads spin for a while after their work
            ours += [timed(neighbours, connection, query) for query in part]
    (bare_times, exact), (our_times, found) = zip(*bare, strict=True), zip(*ours, strict=True)
    print(f"Exact top-10 over {index.ntotal:,} × {WIDTH}")
    line(f"  bare IndexFlatIP, {faiss.omp_get_max_threads()} threads", spread(bare_times))
    line("  through HTTP", spread(our_times))
    extra = 1000 * (np.median(our_times) - np.median(bare_times))
    line("  difference of the medians (target: under 5 ms)", f"{extra:+.2f} ms")
    line("  neighbours in common", f"{overlap(found, [ids[0] for _, ids in exact]):.4f}")
    line("  the first request, which checks and measures the rows", f"{first:.2f} s")


def beside_an_evaluation(port, queries):
    def evaluate():
        with connect(port) as connection:
            return timed(ask, connection, "evaluate?label=category&query=part==0&gallery=part<5")[0]

    with ThreadPoolExecutor(1) as pool, connect(port) as connection:
        evaluation, seconds = pool.submit(evaluate), []
        while not evaluation.done():
            seconds.append(timed(neighbours, connection, queries[len(seconds) % len(queries)])[0])
            time.sleep(0.1)
    line(f"  during an evaluation of {evaluation.result():.0f} s", spread(seconds))


def many_threads(index, queries, n_threads, duration):
    end = time.monotonic() + duration

    def thread(number):
        seconds = []
        while time.monotonic() < end:
            seconds.append(timed(index.search, queries[number % len(queries)][None], 10)[0])
        return seconds

    with ThreadPoolExecutor(n_threads) as pool:
        seconds = np.concatenate(list(pool.map(thread, range(n_threads))))
    line(f"  bare IndexFlatIP from {n_threads} threads, searches only", spread(seconds))


def many_clients(server, port, n_rows, queries, n_clients, duration):
    end = time.monotonic() + duration

    def client(seed):
        random, seconds, errors = np.random.default_rng(seed), [], []
        with connect(port) as connection:
            while time.monotonic() < end:
                row = int(random.integers(n_rows))
                requests = [
                    ["neighbours", {"vector": queries[row % len(queries)].tolist()}],
                    [f"neighbours?row={row}"],
                    [f"neighbours?row={row}&where=category!={row % 100}"],
                    [f"labels?offset={row}"],
                    [f"features?offset={row}&limit=500"],
                ]
                try:
                    seconds.append(timed(ask, connection, *requests[random.integers(5)])[0])
                except (OSError, RuntimeError, http.client.HTTPException) as error:
                    errors.append(error)
                    connection.close()
        return seconds, errors

    with ThreadPoolExecutor(n_clients) as pool:
        clients, memory = [pool.submit(client, seed) for seed in range(n_clients)], []
        for _ in range(6):
            time.sleep(duration / 6)
            status = Path(f"/proc/{server.pid}/status").read_text()
            memory.append(int(status.split("RssAnon:")[1].split()[0]) // 1024)
    seconds, errors = ([x for one in clients for x in one.result()[n]] for n in (0, 1))
    print(f"{n_clients} clients for {duration:g} s: searches, labels and features")
    line("  requests; errors (target: none)", f"{len(seconds):,}; {len(errors)} {errors[:1] or ''}")
    line("  latency", spread(seconds))
    line("  the server's own memory at each sixth, MB (target: flat)", ", ".join(map(str, memory)))


def bare_index(rows, lists, visited):
    """FAISS's own index of the same shape, with no second ranking."""
    index = faiss.index_factory(WIDTH, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.train(rows[: 40 * lists])
    index.add(rows)
    index.nprobe = visited
    return index


def approximate_search(store, port, rows, queries):
    seconds, printed = run(*FEATSTORE, "index", store, "--json")
    [report] = json.loads(printed)
    exact = faiss.knn(queries, rows, 10, faiss.METRIC_INNER_PRODUCT)[1]
    with connect(port) as connection:
        first, _ = timed(neighbours, connection, queries[0], True)
        times, found = zip(*(timed(neighbours, connection, q, True) for q in queries), strict=True)
    index = bare_index(rows, report["lists"], report["visited"])
    bare_times, bare = zip(*(timed(index.search, q[None], 10) for q in queries), strict=True)
    print(f"Approximate top-10 over {len(rows):,} × {WIDTH}")
    line("  bare IVF, SQ8, visiting as many lists", spread(bare_times))
    line("  its recall@10", f"{overlap([ids[0] for _, ids in bare], exact):.4f}")
    line("  featstore index", f"{seconds:.0f} s, {report['bytes'] / 1e6:.0f} MB")
    visited = f"{report['visited']} of {report['lists']} lists"
    line("  the recall@10 that it reports", f"{report['recall_at_10']:.4f}, visiting {visited}")
    line("  recall@10 of new vectors (target: 0.95)", f"{overlap(found, exact):.4f}")
    line("  through HTTP (target: median under 10 ms)", spread(times))
    line("  the first request", f"{first:.2f} s")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--exact-rows", type=int, default=200_000, help="0 skips that part")
parser.add_argument("--approximate-rows", type=int, default=1_000_000, help="0 skips that part")
parser.add_argument("--queries", type=int, default=500)
parser.add_argument("--clients", type=int, default=32)
parser.add_argument("--seconds", type=float, default=60)
sizes = parser.parse_args()
if sizes.exact_rows:
    with served(sizes.exact_rows, sizes.queries) as (_, server, port, rows, queries):
        flat = faiss.IndexFlatIP(WIDTH)
        flat.add(rows)
        exact_search(port, flat, queries)
        beside_an_evaluation(port, queries)
        many_clients(server, port, len(rows), queries, sizes.clients, sizes.seconds)
        many_threads(flat, queries, sizes.clients, sizes.seconds / 6)
if sizes.approximate_rows:
    with served(sizes.approximate_rows, sizes.queries) as (store, _, port, rows, queries):
        approximate_search(store, port, rows, queries)
