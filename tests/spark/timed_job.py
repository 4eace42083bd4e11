"""Times a Spark SQL job whose reducers fetch from a shuffle service that already listens on 127.0.0.1.

It runs the job once, prints `ready` and waits for a line of standard input. It then repeats the reduce stage, and
prints one line of JSON. The job's time is that of its map stage plus the repeated reduce stage.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from jobs import CONF, App, create_scratch_directory, expect, expect_no_recovery

TIMED_CONF = {
    "spark.sql.adaptive.enabled": "false",
    "spark.shuffle.io.connectionTimeout": "120s",
    "spark.executor.extraJavaOptions": "",
}


def time_job(app: App, args: argparse.Namespace) -> dict[str, float]:
    app.wait_for_executors()
    table = app.spark.range(args.rows, numPartitions=args.maps).selectExpr("xxhash64(id) AS key", "id")
    rows = table.repartition(args.partitions, "key")._jdf.queryExecution().toRdd()
    since = app.count_events()
    expect(rows.count() == args.rows, "wrong row count")
    map_stage = app.get_events("StageCompleted", since)[0]["Stage Info"]
    map_seconds = (map_stage["Completion Time"] - map_stage["Submission Time"]) / 1000

    print("ready", flush=True)
    sys.stdin.readline()
    since = app.count_events()
    start = time.monotonic()
    expect(rows.count() == args.rows, "wrong row count")
    reduce_seconds = time.monotonic() - start
    expect_no_recovery(app, since)
    expect(not app.get_tasks("ShuffleMapTask", since), "map tasks ran again")
    return {
        "job_s": map_seconds + reduce_seconds,
        "reduce_s": reduce_seconds,
        "fetch_wait_s": app.sum_read_metric("Fetch Wait Time", since) / 1000,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--local-dir", type=Path, help="the executors write in a new directory under this one")
    parser.add_argument("--conf", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--maps", type=int, default=200)
    parser.add_argument("--partitions", type=int, default=200)
    args = parser.parse_args()
    with create_scratch_directory(args.local_dir, args.port) as (scratch, conf):
        app = App(CONF | TIMED_CONF | conf | dict(pair.split("=", 1) for pair in args.conf), scratch, None)
        print(json.dumps(time_job(app, args)), flush=True)
        app.spark.stop()


if __name__ == "__main__":
    main()
