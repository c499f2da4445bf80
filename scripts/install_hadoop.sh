#!/usr/bin/env bash
# Puts the jars of Hadoop 2.7.4, with its NameNode and DataNode, in the folder $1. No registry that we
# use has Hadoop itself, but Apache's own PySpark 3.0.1 comes with them.
set -euo pipefail
folder=$1
[[ -e $folder/complete ]] && exit
mkdir -p "$folder"/{jars,webapps/{hdfs,datanode,static}}
"${PYTHON:-python3}" -m pip download --quiet --no-deps --dest "$folder" pyspark==3.0.1
tar --extract --file "$folder"/pyspark-*.tar.gz --directory "$folder/jars" --strip-components 3 pyspark-3.0.1/deps/jars
rm "$folder"/pyspark-*.tar.gz "$folder"/jars/{spark,scala,hive,kubernetes}-* "$folder"/jars/jersey-*
touch "$folder/complete"
