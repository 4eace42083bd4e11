"""A Spark driver that prints its application's id, then runs the commands `shuffle` and `stop` from standard input."""

import argparse
import operator
import sys

from pyspark import SparkConf, SparkContext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conf", action="append", default=[], metavar="KEY=VALUE")
    conf = SparkConf().setAppName("driver").set("spark.ui.enabled", "false")
    conf.set("spark.shuffle.service.enabled", "true")
    for setting in parser.parse_args().conf:
        conf.set(*setting.split("=", 1))
    context = SparkContext(conf=conf)
    print("application", context.applicationId, flush=True)
    # While an RDD is referenced, Spark does not remove its shuffle.
    sums = context.parallelize(range(100), 2).keyBy(lambda number: number % 2).reduceByKey(operator.add)
    while sys.stdin.readline().strip() == "shuffle":
        print("done", sums.values().sum(), flush=True)
    context.stop()
    print("done", flush=True)


if __name__ == "__main__":
    main()
