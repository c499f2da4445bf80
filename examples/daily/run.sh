#!/usr/bin/env bash
# One day's work: train on the day's clicks, starting from the day before, then score and predict.
#
#   export AWS_ACCESS_KEY_ID=… AWS_SECRET_ACCESS_KEY=… AWS_REGION=…    # and AWS_ENDPOINT_URL, if not AWS
#   python3 make_day.py s3://bucket 2026-01-01 && ./run.sh s3://bucket 2026-01-01
#   python3 make_day.py s3://bucket 2026-01-02 && ./run.sh s3://bucket 2026-01-02 2026-01-01
#
# A local folder works in place of the bucket. If it is cut short, run it again: it goes on.
set -euo pipefail
root=${1:?give ROOT DAY [DAY_BEFORE]} day=${2:?give ROOT DAY [DAY_BEFORE]} before=${3:-}
clicks=$root/clicks/day=$day job=$root/jobs/$day

gradhive train "$(dirname "$0")/job.toml" --job-dir "$job" \
    --training-data "$clicks/split=train" --validation-data "$clicks/split=validation" \
    ${before:+--checkpoint-dir-for-init "$root/jobs/$before"} >&2

gradhive evaluate --model "$job" --validation-data "$clicks/split=test" --num-workers 2 --json

gradhive predict --model "$job" --prediction-data "$clicks/split=test" --num-workers 2 \
    --keep-columns user_id,item_id,weight,click,purchase --output "$root/predictions-$day.parquet" >&2
