"""Prints a line of JSON for each Spark SQL expression in the arguments: its hash, and its UnsafeRow."""

import json
import sys

from pyspark.sql import SparkSession


def main() -> None:
    spark = (
        SparkSession.builder.master("local[1]")
        .config("spark.ui.enabled", "false")
        .config("spark.sql.timeType.enabled", "true")
        # Otherwise the optimizer evaluates `hash`, and the generated code that a shuffle uses does not run.
        .config("spark.sql.optimizer.excludedRules", "org.apache.spark.sql.catalyst.optimizer.ConstantFolding")
        .getOrCreate()
    )
    for expression in sys.argv[1:]:
        keys = spark.range(1).selectExpr(f"{expression} AS key")
        unsafe_row = keys._jdf.queryExecution().executedPlan().executeCollect()[0]
        key_hash = keys.selectExpr("hash(key)").collect()[0][0]
        print(json.dumps({"hash": key_hash, "row": bytes(unsafe_row.getBytes()).hex()}))
    spark.stop()


if __name__ == "__main__":
    main()
