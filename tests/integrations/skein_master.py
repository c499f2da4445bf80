"""Stands in for skein's application master, which needs Hadoop.

It serves the real client over gRPC on loopback, and runs each container's script here, with the
files and variables that YARN would give it.
"""

import os
import queue
import shutil
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import skein
from skein.proto import skein_pb2 as pb
from skein.proto import skein_pb2_grpc


class Master(skein_pb2_grpc.AppMasterServicer):
    def __init__(self, spec, folder):
        self.spec = skein.ApplicationSpec.from_file(self._saved(spec, folder))
        self.folder = folder
        self.keys, self.pages, self.containers, self.statuses = {}, {}, {}, {}
        self.ending = None
        self._watches, self._started, self._restarts = [], Counter(), Counter()
        self._lock = threading.RLock()
        self._security = skein.Security.new_credentials()
        certificate, key = self._security.cert_bytes, self._security.key_bytes
        self._server = grpc.server(ThreadPoolExecutor(64))
        skein_pb2_grpc.add_AppMasterServicer_to_server(self, self._server)
        tls = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
        self._port = self._server.add_secure_port("127.0.0.1:0", tls)

    @staticmethod
    def _saved(spec, folder):
        folder.mkdir()
        spec.to_protobuf()
        spec.to_file(path := str(folder / "application.yaml"))
        return path

    def __enter__(self):
        self._server.start()
        with self._lock:
            for name, service in self.spec.services.items():
                for _ in range(service.instances):
                    self._launch(name)
        return self

    def __exit__(self, *_):
        self._end("KILLED", "the test is over")
        self._server.stop(None)

    def log(self, container):
        return (self.folder / container / "log").read_text()

    def _launch(self, name):
        service, container = self.spec.services[name], f"{name}_{self._started[name]}"
        self._started[name] += 1
        (home := self.folder / container).mkdir()
        (home / ".skein.crt").write_bytes(self._security.cert_bytes)
        (home / ".skein.pem").write_bytes(self._security.key_bytes)
        (home / ".skein.sh").write_text(service.script)
        for target, archive in service.files.items():
            shutil.unpack_archive(archive.source.removeprefix("file://"), home / target)
        variables = {
            "SKEIN_APPLICATION_ID": "application_1_1",
            "SKEIN_APPMASTER_ADDRESS": f"127.0.0.1:{self._port}",
            "SKEIN_CONTAINER_ID": container,
            "CONTAINER_ID": container,
            "LOCAL_DIRS": str(self.folder),
            "NM_HOST": "127.0.0.1",
        }
        with (home / "log").open("w") as log:
            self.containers[container] = subprocess.Popen(
                ["bash", ".skein.sh"],
                cwd=home,
                env={**os.environ, **service.env, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=self._reap, args=[name, container], daemon=True).start()

    def _reap(self, name, container):
        status, service = self.containers[container].wait(), self.spec.services[name]
        with self._lock:
            self.statuses[container] = status
            for key, item in list(self.keys.items()):
                if f"{item.owner.service_name}_{item.owner.instance}" == container:
                    del self.keys[key]
            if status and not self.ending:
                if self._restarts[name] < service.max_restarts:
                    self._restarts[name] += 1
                    self._launch(name)
                elif not service.allow_failures:
                    self._end("FAILED", f"{container} failed:\n{self.log(container)}")
            if self.statuses.keys() == self.containers.keys():
                self._end("SUCCEEDED", "")

    def _end(self, status, diagnostics):
        with self._lock:
            self.ending = self.ending or (status, diagnostics)
            for process in self.containers.values():
                process.terminate()

    def shutdown(self, request, context):
        self._end(pb.FinalStatus.Type.Name(request.final_status), request.diagnostics)
        return pb.Empty()

    def GetRange(self, request, context):
        with self._lock:
            found = [item for key, item in self.keys.items() if request.start <= key < request.end]
        return pb.GetRangeResponse(count=len(found), result_type=request.result_type, result=found)

    def PutKey(self, request, context):
        owner = request.owner if request.HasField("owner") else None
        with self._lock:
            if request.ignore_owner and request.key in self.keys:
                owner = self.keys[request.key].owner
            self.keys[request.key] = pb.KeyValue(key=request.key, value=request.value, owner=owner)
            for number, (watch, replies) in enumerate(self._watches):
                if watch.start <= request.key < watch.end:
                    event = [self.keys[request.key]]
                    replies.put(pb.WatchResponse(watch_id=number, type="PUT", event=event))
        return pb.PutKeyResponse()

    def Transaction(self, request, context):
        calls = {"get_range": self.GetRange, "put_key": self.PutKey}
        with self._lock:
            # Only `exists` and `missing`, which compare a key's value with nothing.
            holds = all(
                (each.key not in self.keys) == (each.operator == pb.Condition.EQUAL)
                for each in request.condition
            )
            results = [
                pb.OpResponse(**{kind.name: calls[kind.name](body, context)})
                for operation in (request.on_success if holds else request.on_failure)
                for kind, body in operation.ListFields()
            ]
        return pb.TransactionResponse(succeeded=holds, result=results)

    def Watch(self, requests, context):
        replies = queue.Queue()
        context.add_callback(lambda: replies.put(None))
        watch = next(requests).create
        with self._lock:
            replies.put(pb.WatchResponse(watch_id=len(self._watches), type="CREATE"))
            self._watches.append((watch, replies))
        yield from iter(replies.get, None)

    def AddProxy(self, request, context):
        if request.route in self.pages:
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "that route is taken")
        self.pages[request.route] = request
        return pb.Empty()

    def RemoveProxy(self, request, context):
        del self.pages[request.route]
        return pb.Empty()

    def GetProxies(self, request, context):
        return pb.GetProxiesResponse(proxy=self.pages.values())

    def UiInfo(self, request, context):
        return pb.UIInfoResponse(ui_address=["http://127.0.0.1/"], proxy_prefix="/pages")
