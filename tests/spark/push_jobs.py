"""Runs Spark jobs with push-based shuffle against merging services that listen on 127.0.0.2 and 127.0.0.3."""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from operator import add
from pathlib import Path
from typing import Any

import jobs
from jobs import KEYS, MAPS, ROWS, App, Conf, build_sums, expect, expect_sums

WORKER_HOSTS = ["127.0.0.2", "127.0.0.3"]
JVM_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
AGENT_SOURCE = Path(__file__).resolve().parent / "src/PushAgent.java"

CONF = jobs.CONF | {
    "spark.shuffle.push.enabled": "true",
    # Pushing requires a serializer whose records can be relocated.
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    # Below this total size, the driver may finalize at once and discard the results.
    "spark.shuffle.push.minShuffleSizeToWait": "0",
    # With 0, Spark reports a failed chunk twice, and its fallback throws NoSuchElementException.
    "spark.shuffle.io.maxRetries": "1",
    "spark.shuffle.io.retryWait": "1s",
    "spark.shuffle.readHostLocalDisk": "true",
    "spark.sql.shuffle.partitions": "8",
    "spark.sql.adaptive.coalescePartitions.minPartitionSize": "64k",
}


def wait_until(condition: Callable[[], object], description: str) -> None:
    deadline = time.monotonic() + jobs.TIMEOUT_SECONDS
    while not condition():
        expect(time.monotonic() < deadline, f"timed out waiting for {description}")
        time.sleep(0.1)


def collect_and_count(app: App, collect: Callable[[], list[Any]]) -> Counter[str]:
    """Checks the sums that `collect` returns, and returns the shuffle read metrics of its tasks."""
    since = app.count_events()
    expect_sums(collect())
    jobs.expect_no_recovery(app, since)
    totals: Counter[str] = Counter()
    for task in app.get_events("TaskEnd", since):
        metrics = task["Task Metrics"]["Shuffle Read Metrics"]
        totals.update(metrics["Push Based Shuffle"])
        totals["Blocks Fetched"] += metrics["Remote Blocks Fetched"] + metrics["Local Blocks Fetched"]
    return totals


def expect_merged_reads(app: App, collect: Callable[[], list[Any]]) -> Counter[str]:
    """`collect` must read all partitions in one task, so that one merger is local and the other is remote."""
    totals = collect_and_count(app, collect)
    expect(totals["Merged Remote Blocks Fetched"], "no merged chunk was fetched from a service")
    expect(totals["Merged Local Blocks Fetched"], "no merged chunk was read host-locally")
    # The other counters also count the chunks whose read fails.
    expect(not totals["Merged Fetch Fallback Count"], "a reducer fell back to the map outputs")
    return totals


def group_by_sql(app: App) -> Counter[str]:
    query = f"SELECT id % {KEYS}, sum(id) FROM range(0, {ROWS}, 1, {MAPS}) GROUP BY 1"
    return expect_merged_reads(app, app.spark.sql(query).coalesce(1).collect)


def fall_back_and_remove(app: App) -> Counter[str]:
    earlier_files = app.find_files("shuffleMerged_*")
    sums = build_sums(app)
    expect_merged_reads(app, sums.coalesce(1).collect)
    files = app.find_files("shuffleMerged_*") - earlier_files
    for file in files:
        if file.suffix == ".data":
            file.unlink()
    totals = collect_and_count(app, sums.coalesce(1).collect)
    expect(totals["Merged Fetch Fallback Count"], "no reducer fell back to the map outputs")
    sums.cleanShuffleDependencies(blocking=True)
    wait_until(lambda: not files & app.find_files("shuffleMerged_*"), "RemoveShuffleMerge to delete the files")
    return totals


def pause_during_pushes(app: App) -> Counter[str]:
    """Pauses after half of the maps. A merger that restarts then loses their blocks."""
    pause_file = app.pause_file
    resume_file = app.scratch / "resume"

    def wait_for_resume(map_index: int, rows: Iterable[int]) -> Iterable[int]:
        if pause_file and map_index == MAPS // 2:
            pause_file.touch()
            while pause_file.exists():
                time.sleep(0.05)
            resume_file.touch()
        while pause_file and map_index > MAPS // 2 and not resume_file.exists():
            time.sleep(0.05)
        return rows

    rows = app.context.range(ROWS, numSlices=MAPS).mapPartitionsWithIndex(wait_for_resume)
    return expect_merged_reads(app, rows.map(lambda i: (i % KEYS, i)).reduceByKey(add, 8).coalesce(1).collect)


def pause_after_finalizing(app: App) -> Counter[str]:
    sums = build_sums(app)
    expect_merged_reads(app, sums.coalesce(1).collect)
    app.pause()
    return expect_merged_reads(app, sums.coalesce(1).collect)


JOBS = {
    "sql": group_by_sql,
    "fallback": fall_back_and_remove,
    "pause-during-pushes": pause_during_pushes,
    "pause-after-finalizing": pause_after_finalizing,
}


def build_agent(scratch: Path) -> Path:
    classes = scratch / "agent"
    class_path = f"{scratch}/jars/*"
    subprocess.run(["javac", "-nowarn", "-proc:none", "-cp", class_path, "-d", classes, AGENT_SOURCE], check=True)
    manifest = scratch / "manifest.txt"
    manifest.write_text("Premain-Class: PushAgent\n")
    jar = scratch / "agent.jar"
    subprocess.run(["jar", "--create", "--file", jar, "--manifest", manifest, "-C", classes, "."], check=True)
    return jar


def start_cluster(scratch: Path, conf: Conf) -> str:
    """Starts a Master, and a Worker on each host. Returns the master's URL."""
    security_options = [f"-D{key}={value}" for key, value in conf.items() if key.startswith("spark.authenticate")]
    daemon_options = " ".join([JVM_OPTIONS, "-Dspark.master.rest.enabled=false", *security_options])

    def start_daemon(name: str, host: str, *arguments: str) -> None:
        environment = os.environ | {
            "SPARK_DAEMON_JAVA_OPTS": daemon_options,
            "SPARK_LOCAL_IP": host,
            "SPARK_LOCAL_HOSTNAME": host,
            "SPARK_LOCAL_DIRS": str(scratch / "local" / host),
        }
        command = [f"{scratch}/bin/spark-class", f"org.apache.spark.deploy.{name}", "--host", host, "--webui-port", "0"]
        subprocess.Popen([*command, *arguments], env=environment, stdout=sys.stderr)

    def is_listening() -> bool:
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"spark://127.0.0.1:{port}"
    start_daemon("master.Master", "127.0.0.1", "--port", str(port))
    wait_until(is_listening, "the Master to listen")
    for host in WORKER_HOSTS:
        work_directory = str(scratch / "work" / host)
        start_daemon("worker.Worker", host, "--cores", "1", "--memory", "1g", "--work-dir", work_directory, url)
    return url


def run_jobs(names: list[str], conf: Conf, scratch: Path, pause_file: Path | None) -> bool:
    """Prints a line of JSON for each job. A job that fails raises an exception."""
    master_url = start_cluster(scratch, conf)
    java_options = f"{JVM_OPTIONS} -javaagent:{build_agent(scratch)}"
    cluster_conf = {
        "spark.master": master_url,
        "spark.driver.extraJavaOptions": java_options,
        "spark.executor.extraJavaOptions": java_options,
    }
    app = App(CONF | cluster_conf | conf, scratch, pause_file)
    app.wait_for_executors()
    for name in names:
        print(json.dumps({"name": name, **JOBS[name](app)}), flush=True)
    app.spark.stop()
    return True


if __name__ == "__main__":
    jobs.run_command(argparse.ArgumentParser(description=__doc__), list(JOBS), run_jobs)
