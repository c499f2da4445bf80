"""A real HDFS for a test: a name service with two NameNodes, on a machine with only loopback."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from conftest import MARK, wait_until
from machines import machine

SERVICE = "hdfs://lake"
NAMENODES = {"a": 8020, "b": 8021}
HDFS = "org.apache.hadoop.hdfs"
FAILOVER = f"{HDFS}.server.namenode.ha.ConfiguredFailoverProxyProvider"
SETTINGS = {
    "fs.defaultFS": SERVICE,
    "fs.permissions.umask-mode": "027",
    "dfs.nameservices": "lake",
    "dfs.ha.namenodes.lake": ",".join(NAMENODES),
    **{f"dfs.namenode.rpc-address.lake.{id}": f"localhost:{at}" for id, at in NAMENODES.items()},
    **{f"dfs.namenode.http-address.lake.{id}": f"localhost:1{at}" for id, at in NAMENODES.items()},
    "dfs.client.failover.proxy.provider.lake": FAILOVER,
    "dfs.replication": 1,
    # Small, so that a test's files have several blocks.
    "dfs.blocksize": 1 << 20,
    "dfs.webhdfs.enabled": "false",
    "dfs.heartbeat.interval": 1,
    "dfs.namenode.safemode.extension": 0,
}
LOGGING = """
log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.target=System.err
log4j.appender.out.layout=org.apache.log4j.SimpleLayout
"""


class Hadoop:
    def __init__(self, host, folder):
        self.host, self.folder, self.daemons = host, folder, {}
        self.tools = Path(os.environ.get("GRADHIVE_TEST_TOOLS", ""), "hadoop")
        if not (self.tools / "complete").exists():
            assert not os.environ.get("GRADHIVE_REQUIRE_DATA"), "Hadoop is missing"
            pytest.skip("Hadoop is missing")
        (folder / "log4j.properties").write_text(LOGGING)
        edits = {"dfs.namenode.shared.edits.dir": (folder / "edits").as_uri()}
        properties = "".join(
            f"<property><name>{name}</name><value>{value}</value></property>\n"
            for name, value in (SETTINGS | edits).items()
        )
        for name in "core-site.xml", "hdfs-site.xml":
            (folder / name).write_text(f"<configuration>\n{properties}</configuration>\n")

    def java(self, main, *args):
        options = ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        classes = f"{self.folder}:{self.tools}:{self.tools}/jars/*"
        # As root, who is HDFS's superuser since it starts the NameNodes.
        return ["env", "-u", "HADOOP_USER_NAME", "java", *options, "-cp", classes, main, *args]

    def shell(self, *args):
        """Hadoop's own `hdfs dfs`."""
        return self.host.run(*self.java("org.apache.hadoop.fs.FsShell", *args)).stdout

    def namenode(self, id, *args):
        own = [
            f"-Ddfs.ha.namenode.id={id}",
            f"-Ddfs.namenode.name.dir={(self.folder / id).as_uri()}",
        ]
        return self.java(f"{HDFS}.server.namenode.NameNode", *own, *args)

    def start(self, name, command):
        # They outlive a test, which ends all processes that have its mark.
        variables = {key: value for key, value in os.environ.items() if key != MARK}
        with open(self.folder / f"{name}.log", "a") as log:
            self.daemons[name] = self.host.start(*command, stdout=log, stderr=log, env=variables)

    def kill(self, name):
        daemon = self.daemons.pop(name)
        daemon.kill()
        daemon.wait()

    def await_log(self, name, text):
        def has_said():
            said = (self.folder / f"{name}.log").read_text()
            assert self.daemons[name].poll() is None, said
            return text in said

        wait_until(has_said)

    def activate(self, id):
        self.host.run(
            *self.java(f"{HDFS}.tools.DFSHAAdmin", "-transitionToActive", "--forceactive", id)
        )

    def begin(self):
        self.host.run(*self.namenode("a", "-format"))
        shutil.copytree(self.folder / "a", self.folder / "b")
        for id in NAMENODES:
            self.start(id, self.namenode(id))
        place = f"-Ddfs.datanode.data.dir={(self.folder / 'blocks').as_uri()}"
        self.start("datanode", self.java(f"{HDFS}.server.datanode.DataNode", place))
        for id in NAMENODES:
            self.await_log(id, "processReport")
        self.activate("a")
        self.shell("-mkdir", "-p", "/user/alice")
        self.shell("-chmod", "755", "/user")
        self.shell("-chown", "alice", "/user/alice")


@contextlib.contextmanager
def hadoop(folder):
    with machine("localhost") as host:
        cluster = Hadoop(host, folder)
        try:
            cluster.begin()
            yield cluster
        finally:
            for name in list(cluster.daemons):
                cluster.kill(name)
