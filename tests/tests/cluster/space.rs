//! A namespace for one test, with a shared volume and a user who has only the documented rights.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use gradhive_tests::{Ended, Process, Sandbox, in_repo, wait_until};
use serde_json::{Value, json};

/// The census job, with its data and folder in the volume.
const CENSUS: &str = "examples/census.toml --launcher kubernetes --volume claim_name=shared,mount_path=/shared \
                      --training-data /shared/adult.data.gz --validation-data /shared/adult.test.gz --job-dir /shared/job";

pub fn variable(name: &str) -> Option<String> {
    std::env::var(format!("GRADHIVE_TEST_{name}")).ok()
}

/// Whether the cluster was started for these tests, which may then harm its network.
pub fn is_disposable() -> bool {
    variable("VOLUMES").is_some()
}

/// Removed when dropped.
pub struct Space {
    pub name: String,
    /// Where commands run. It has the user's kubeconfig, and no way to the volume.
    pub sandbox: Sandbox,
}

impl Space {
    pub fn new() -> Self {
        let space = Self {
            name: format!("gradhive-test-{}", &gradhive_storage::random_token().unwrap()[..8]),
            sandbox: Sandbox::default(),
        };
        let (name, labels) =
            (&space.name, json!({"pod-security.kubernetes.io/enforce": "restricted"}));
        space.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}));
        space.sandbox.link("examples", &in_repo("examples"));
        let folder = variable("VOLUMES").map(|all| Path::new(&all).join(&space.name));
        if let Some(folder) = &folder {
            std::fs::create_dir(folder).unwrap();
            std::fs::set_permissions(folder, PermissionsExt::from_mode(0o777)).unwrap();
        }
        space.add_volume("shared", folder.as_deref());
        space.add_user();
        wait_until("pods are admitted", || space.get("serviceaccount/default"));
        space.start_pod("shelf", json!({}));
        for file in ["adult.data.gz", "adult.test.gz"] {
            space.upload(&in_repo("examples/data/adult").join(file));
        }
        space
    }

    /// Makes the claim `name`, of a `folder` on this machine or else of the cluster's storage class.
    pub fn add_volume(&self, name: &str, folder: Option<&Path>) {
        let class = variable("STORAGE_CLASS").unwrap_or(format!("{}-{name}", self.name));
        let (modes, size) = (["ReadWriteMany"], json!({"storage": "1Gi"}));
        if let Some(path) = folder {
            let spec = json!({"storageClassName": class, "accessModes": modes, "capacity": size, "hostPath": {"path": path}});
            self.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": class}, "spec": spec}));
        }
        let spec = json!({"storageClassName": class, "accessModes": modes, "resources": {"requests": size}});
        self.create(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}));
    }

    fn add_user(&self) {
        self.kubectl(&format!("apply -f {}", in_repo("deploy/user-role.yaml").display()));
        self.kubectl("create serviceaccount user");
        self.kubectl(&format!(
            "create rolebinding user --role gradhive-user --serviceaccount {}:user",
            self.name
        ));
        let mut config: Value =
            serde_json::from_str(&self.kubectl("config view --minify --flatten -o json")).unwrap();
        config["users"][0]["user"] = json!({"token": self.kubectl("create token user").trim()});
        config["contexts"][0]["context"]["namespace"] = json!(self.name);
        self.sandbox.write("kubeconfig", config.to_string());
    }

    fn attempt(&self, args: &[&str], input: &[u8]) -> Output {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(["--namespace", &self.name]).args(args).current_dir(self.sandbox.path(""));
        let mut child = kubectl
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("kubectl is on PATH");
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap()
    }

    /// Runs `kubectl` as the cluster's administrator, to success.
    #[track_caller]
    pub fn kubectl_with(&self, args: &[&str], input: &[u8]) -> Vec<u8> {
        let output = self.attempt(args, input);
        assert!(
            output.status.success(),
            "kubectl {args:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        output.stdout
    }

    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        String::from_utf8(self.kubectl_with(&Vec::from_iter(line.split_whitespace()), b"")).unwrap()
    }

    #[track_caller]
    pub fn create(&self, manifest: Value) {
        self.kubectl_with(&["create", "-f", "-"], manifest.to_string().as_bytes());
    }

    /// Pauses first, since it is called in loops.
    pub fn get(&self, object: &str) -> Option<Value> {
        std::thread::sleep(Duration::from_millis(300));
        serde_json::from_slice(&self.attempt(&["get", object, "-o", "json"], b"").stdout).ok()
    }

    /// The names of the objects of `kinds` that `selector` picks.
    pub fn names(&self, kinds: &str, selector: &str) -> Vec<String> {
        std::thread::sleep(Duration::from_millis(300));
        self.kubectl(&format!("get {kinds} -l {selector} -o name"))
            .lines()
            .map(str::to_owned)
            .collect()
    }

    /// Starts an idle pod that has the volume, and `more` in its spec, whose `mounts` go to its container.
    pub fn start_pod(&self, name: &str, mut more: Value) {
        let mut take = |key: &str, own: Value| {
            let given = more.as_object_mut().unwrap().remove(key).unwrap_or(json!([]));
            Vec::from_iter(given.as_array().unwrap().iter().cloned().chain([own]))
        };
        let volumes = take(
            "volumes",
            json!({"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}),
        );
        let mounts = take("mounts", json!({"name": "shared", "mountPath": "/shared"}));
        let mut spec = json!({
            "terminationGracePeriodSeconds": 0,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "volumes": volumes,
            "containers": [{
                "name": "main", "image": variable("IMAGE").expect("`make test-cluster` names the images"),
                "command": ["sleep", "infinity"], "volumeMounts": mounts,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        });
        spec.as_object_mut().unwrap().append(more.as_object_mut().unwrap());
        self.create(
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
        );
        self.kubectl(&format!("wait pod/{name} --for condition=Ready --timeout 900s"));
    }

    /// Runs a shell command in `pod`, in the volume.
    #[track_caller]
    pub fn shell(&self, pod: &str, command: &str, input: &[u8]) -> Vec<u8> {
        self.kubectl_with(
            &["exec", "-i", pod, "--", "sh", "-c", &format!("cd /shared && {command}")],
            input,
        )
    }

    /// Copies a file or a program into the volume.
    pub fn upload(&self, file: &Path) {
        let name = file.file_name().unwrap().display();
        self.shell(
            "shelf",
            &format!("cat > {name} && chmod +x {name}"),
            &std::fs::read(file).unwrap(),
        );
    }

    /// The command that trains the census job. A flag in `flags` replaces the usual one.
    pub fn train_line(&self, flags: &str) -> String {
        let usual = format!(
            "{CENSUS} --image-name {} --worker-image-name {}",
            variable("IMAGE").unwrap(),
            variable("WORKER_IMAGE").unwrap()
        );
        let is_given = |flag: &&str| {
            flags
                .split_whitespace()
                .any(|word| word.strip_prefix("--") == flag.split_whitespace().next())
        };
        format!(
            "gradhive train {} {flags}",
            Vec::from_iter(usual.split(" --").filter(|flag| !is_given(flag))).join(" --")
        )
    }

    pub fn spawn(&self, flags: &str) -> Process {
        self.sandbox.spawn(&self.train_line(flags))
    }

    pub fn train(&self, flags: &str) -> Ended {
        self.spawn(flags).wait()
    }

    /// Runs another command of `gradhive`.
    pub fn gradhive(&self, line: &str) -> Ended {
        self.sandbox.spawn(&format!("gradhive {line}")).wait()
    }

    /// Waits until `holds` of the census job's status, which must not end first.
    pub fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_until(what, || {
            std::thread::sleep(Duration::from_millis(300));
            let status: Value =
                serde_json::from_str(&self.gradhive("status census --json").stdout).ok()?;
            assert!(
                holds(&status) || status["status"] == "running",
                "the job ended before {what}: {status}"
            );
            holds(&status).then_some(status)
        })
    }

    /// Waits until the job has just so many servers and workers at work, and has gone further with them.
    pub fn await_team(&self, servers: usize, workers: usize) -> Value {
        let count = |status: &Value, role: &str| {
            status["processes"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|process| process["role"] == role && process["addr"] != "")
                .count()
        };
        let is_whole = |status: &Value| {
            (count(status, "ps"), count(status, "worker")) == (servers, workers)
                && status["activity"] == "training"
        };
        let version = self.until(&format!("it has {servers} servers and {workers} workers"), is_whole)["model_version"].as_u64();
        self.until("it goes further", |status| {
            is_whole(status) && status["model_version"].as_u64() > version
        })
    }

    /// Runs `harm`, and waits until another pod of that name runs.
    pub fn replace(&self, pod: &str, harm: impl FnOnce()) {
        let object = format!("pod/{pod}");
        let uid = self.get(&object).unwrap()["metadata"]["uid"].clone();
        harm();
        wait_until(&format!("{pod} is replaced"), || {
            self.get(&object)
                .filter(|pod| pod["metadata"]["uid"] != uid && pod["status"]["phase"] == "Running")
        });
    }

    #[track_caller]
    pub fn assert_no_servers_or_workers(&self) {
        assert_eq!(self.names("pods", "gradhive/role,gradhive/role!=master"), [""; 0]);
    }

    /// Waits until nothing of the job is left, but for its folder.
    pub fn await_nothing_left(&self) {
        let kinds = "jobs,pods,services,secrets,configmaps,serviceaccounts,roles,rolebindings";
        wait_until("the job's objects are gone", || {
            self.names(kinds, "gradhive/job").is_empty().then_some(())
        });
    }

    /// Copies the job folder to the sandbox's `job`.
    pub fn fetch(&self) {
        self.sandbox.write("job.tar", self.shell("shelf", "tar c job", b""));
        assert!(
            Command::new("tar")
                .args(["xf", "job.tar"])
                .current_dir(self.sandbox.path(""))
                .status()
                .unwrap()
                .success()
        );
    }

    #[track_caller]
    pub fn assert_export_is_a_local_runs(&self, flags: &str) {
        self.fetch();
        self.sandbox
            .spawn(&format!("gradhive train examples/census.toml --job-dir local {flags}"))
            .wait()
            .expect(0, "");
        assert!(self.sandbox.export_files("job") == self.sandbox.export_files("local"));
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for args in [
                &["get", "pods", "-o", "wide"][..],
                &["logs", "-l", "gradhive/job", "--prefix", "--tail", "30"],
            ] {
                eprintln!("{}", String::from_utf8_lossy(&self.attempt(args, b"").stdout));
            }
        }
        self.attempt(
            &[
                "delete",
                "namespace,priorityclass",
                &self.name,
                "--wait=false",
                "--ignore-not-found",
            ],
            b"",
        );
    }
}
