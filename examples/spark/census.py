"""Trains Wide & Deep on the census data as a DataFrame, and predicts with it.

spark-submit --master 'local[2]' examples/spark/census.py jobs/spark-census
"""

import sys
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

import gradhive.spark

EXAMPLES = Path(__file__).absolute().parents[1]
COLUMNS = """
    age int, workclass string, fnlwgt int, education string, education_num int,
    marital_status string, occupation string, relationship string, race string, sex string,
    capital_gain int, capital_loss int, hours_per_week int, native_country string, income string
"""


def read(spark: SparkSession, name: str) -> DataFrame:
    path = f"file://{EXAMPLES}/data/adult/{name}.gz"
    return spark.read.csv(path, COLUMNS, comment="|", ignoreLeadingWhiteSpace=True)


def main(spark: SparkSession, job_dir: str) -> gradhive.Job:
    people, others = read(spark, "adult.data"), read(spark, "adult.test")
    job = gradhive.spark.train(
        people, EXAMPLES / "census.toml", validation_data=others, job_dir=job_dir, num_workers=2
    )
    print(f"AUC {job.metrics['auc']:.4f}")
    gradhive.spark.predict(others, job, keep_columns=["age", "occupation", "income"]).show(5)
    return job


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("give the job's folder, which all executors must share")
    main(SparkSession.builder.appName("census").getOrCreate(), sys.argv[1])
