//! Each role's pod: safe defaults, then the user's template, then the flags and what the role needs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result, Role};
use gradhive_launch::{JobSpec, PYTHON_VARIABLES, PYTHON_WORKER, Plugin};
use gradhive_process::TOKEN_VARIABLE;
use gradhive_process::pod::{HEALTH_PORT, IP_VARIABLE, JOB_VARIABLE};
use gradhive_rpc::HOLDING;
use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, PodTemplateSpec};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::names::{
    CONTAINER, JOB_LABEL, JobName, MASTER_PORT, NAME_VARIABLE, SERVER_PORT, TERMINATION_LOG,
    UID_LABEL,
};
use crate::secret::TOKEN_KEY;
use crate::{flags, template};

/// Where servers and workers find the Secret.
pub(crate) const MOUNT: &str = "/etc/gradhive";
/// The images' user.
const USER: u32 = 65532;
/// How long servers and workers wait for a master. Kubernetes takes up to six minutes to replace one.
pub const MASTER_TIMEOUT: Duration = Duration::from_secs(600);

pub(crate) fn typed<T: DeserializeOwned>(manifest: Value) -> T {
    serde_json::from_value(manifest).expect("gradhive's own manifests have the right types")
}

/// One role's flags.
struct RoleFlags<'a> {
    request: &'a Option<String>,
    limit: &'a Option<String>,
    priority: &'a Option<String>,
    template: &'a Option<PathBuf>,
}

fn role_flags(all: &Settings, role: Role) -> RoleFlags<'_> {
    let (request, limit, priority, template) = match role {
        Role::Master => (
            &all.master_resource_request,
            &all.master_resource_limit,
            &all.master_pod_priority,
            &all.master_pod_template,
        ),
        Role::Server(_) => (
            &all.ps_resource_request,
            &all.ps_resource_limit,
            &all.ps_pod_priority,
            &all.ps_pod_template,
        ),
        Role::Worker(_) => (
            &all.worker_resource_request,
            &all.worker_resource_limit,
            &all.worker_pod_priority,
            &all.worker_pod_template,
        ),
    };
    RoleFlags { request, limit, priority, template }
}

/// The pod of any of `role`'s kind, but for its name and arguments.
pub(crate) fn pod_template(
    job_spec: &JobSpec,
    name: &JobName,
    role: Role,
) -> Result<PodTemplateSpec> {
    let taken = [0, MASTER_PORT, SERVER_PORT, HEALTH_PORT];
    if job_spec.settings.metrics_port.is_some_and(|port| taken.contains(&port)) {
        return Err(Error::input(format!(
            "pods need a fixed --metrics-port, other than {MASTER_PORT} to {HEALTH_PORT}; give one such as 9400"
        )));
    }
    let mut pod = restricted();
    pod.merge_from(defaults(job_spec, name, role));
    let mut pod = customised(pod, &job_spec.settings, role)?;
    pod.merge_from(essentials(job_spec, name, role));
    check(&pod, Some(job_spec.folder().path()), role).map(|()| pod)
}

/// Lays the user's template over `pod`, and the flags over that.
pub(crate) fn customised(
    mut pod: PodTemplateSpec,
    settings: &Settings,
    role: Role,
) -> Result<PodTemplateSpec> {
    let (kind, own) = (role.parts().0, role_flags(settings, role));
    if let Some(path) = own.template {
        pod.merge_from(
            template::read(path).map_err(|error| error.within(format!("--{kind}-pod-template")))?,
        );
    }
    pod.merge_from(from_flags(settings, role, &own)?);
    Ok(pod)
}

/// Refuses a pod with no image, or with no way to the job's folder.
pub(crate) fn check(pod: &PodTemplateSpec, folder: Option<&Path>, role: Role) -> Result<()> {
    let spec = pod.spec.as_ref().expect("it was given one");
    if main_container(spec).image.as_ref().is_none_or(|image| image.trim().is_empty()) {
        return Err(Error::input(
            "--launcher kubernetes needs an --image-name; `make image` builds the images",
        ));
    }
    folder.map_or(Ok(()), |folder| check_sharing(spec, folder, role))
}

fn main_container(spec: &PodSpec) -> &Container {
    // The defaults put it first.
    &spec.containers[0]
}

/// What every pod begins as. It meets the `restricted` Pod Security Standard.
pub(crate) fn restricted() -> PodTemplateSpec {
    typed(json!({"spec": {
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": {"runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": CONTAINER,
            // Python looks here first for the user's name. Most images have none for this number, and
            // PyTorch's optimizers fail without one.
            "env": [{"name": "USER", "value": "gradhive"}],
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    }}))
}

/// What else a template may change.
fn defaults(job_spec: &JobSpec, name: &JobName, role: Role) -> PodTemplateSpec {
    let probe = |failures| json!({"grpc": {"port": HEALTH_PORT}, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": failures});
    let is_master = role == Role::Master;
    let mut pod = json!({"spec": {
        "serviceAccountName": is_master.then(|| name.of(role)),
        "automountServiceAccountToken": is_master,
        // For as long as a server waits for its checkpoint.
        "terminationGracePeriodSeconds": job_spec.timeouts.silence_timeout.0.as_secs().max(25) + 5,
        "containers": [{
            "name": CONTAINER,
            "env": [{"name": "GLIBC_TUNABLES", "value": "glibc.malloc.hugetlb=1"}],
            "readinessProbe": probe(3),
            "livenessProbe": probe(6),
        }],
    }});
    if matches!(role, Role::Server(_)) && job_spec.settings.ps_replicas > 1 {
        let apart = json!({"labelSelector": {"matchLabels": name.server_labels()}, "topologyKey": "kubernetes.io/hostname"});
        pod["spec"]["affinity"] = json!({"podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}],
        }});
        let readiness = &mut pod["spec"]["containers"][0]["readinessProbe"];
        (readiness["grpc"]["service"], readiness["periodSeconds"]) = (HOLDING.into(), 2.into());
    }
    typed(pod)
}

fn from_flags(settings: &Settings, role: Role, own: &RoleFlags) -> Result<PodTemplateSpec> {
    let amounts = |text: &Option<String>, which: &str| {
        flags::resources(text.as_deref().unwrap_or_default())
            .map_err(|error| error.within(format!("--{}-resource-{which}", role.parts().0)))
    };
    let (requests, mut limits) = (amounts(own.request, "request")?, amounts(own.limit, "limit")?);
    // Devices and huge pages can't be overcommitted, so Kubernetes wants a limit for them.
    for (key, amount) in
        requests.iter().filter(|(key, _)| key.contains('/') || key.starts_with("hugepages-"))
    {
        limits.entry(key.clone()).or_insert(amount.clone());
    }
    let (volumes, mounts) = flags::volumes(settings.volume.as_deref().unwrap_or_default())
        .map_err(|error| error.within("--volume"))?;
    let image = settings
        .worker_image_name
        .as_ref()
        .filter(|_| matches!(role, Role::Worker(_)))
        .or(settings.image_name.as_ref());
    let [requests, limits] = [requests, limits].map(|all| Some(all).filter(|all| !all.is_empty()));
    Ok(typed(json!({"spec": {
        "priorityClassName": own.priority,
        "volumes": volumes,
        "containers": [{
            "name": CONTAINER,
            "image": image,
            "imagePullPolicy": settings.image_pull_policy.map(|policy| format!("{policy:?}")),
            "resources": {"requests": requests, "limits": limits},
            "volumeMounts": mounts,
        }],
    }})))
}

fn essentials(job_spec: &JobSpec, name: &JobName, role: Role) -> PodTemplateSpec {
    let field = |variable, path: &str| json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    let uid_label =
        if role == Role::Master { "batch.kubernetes.io/controller-uid" } else { UID_LABEL };
    let mut env = vec![
        field(IP_VARIABLE, "status.podIP"),
        field(JOB_VARIABLE, &format!("metadata.labels['{uid_label}']")),
    ];
    let mut ports = vec![json!({"name": "health", "containerPort": HEALTH_PORT})];
    let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
    if role == Role::Master {
        env.push(field(NAME_VARIABLE, &format!("metadata.labels['{JOB_LABEL}']")));
    } else {
        env.push(json!({"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": name.secret(), "key": TOKEN_KEY}}}));
        volumes.push(json!({"name": CONTAINER, "secret": {"secretName": name.secret()}}));
        mounts.push(json!({"name": CONTAINER, "mountPath": MOUNT, "readOnly": true}));
    }
    let command = match (role, Plugin::in_image(&job_spec.settings)) {
        (Role::Worker(_), Plugin::Program(program)) => vec![literal(&program.to_string_lossy())],
        (Role::Worker(_), Plugin::Python) => {
            env.extend(PYTHON_VARIABLES.map(|(name, value)| json!({"name": name, "value": value})));
            ["python3"].into_iter().chain(PYTHON_WORKER).map(str::to_owned).collect()
        }
        _ => vec![format!("gradhive-{}", role.parts().0)],
    };
    match role {
        Role::Master => ports.push(json!({"name": "grpc", "containerPort": MASTER_PORT})),
        _ if job_spec.listens(role) => {
            ports.push(json!({"name": "grpc", "containerPort": SERVER_PORT}))
        }
        _ => {}
    }
    let mut annotations = json!({"kubectl.kubernetes.io/default-container": CONTAINER});
    if let Some(port) = job_spec.settings.metrics_port {
        ports.push(json!({"name": "metrics", "containerPort": port}));
        annotations["prometheus.io/scrape"] = "true".into();
        annotations["prometheus.io/port"] = port.to_string().into();
    }
    typed(json!({
        "metadata": {"labels": name.pod_labels(role), "annotations": annotations},
        "spec": {
            "restartPolicy": "Never",
            "volumes": volumes,
            "containers": [{
                "name": CONTAINER,
                "command": command,
                "env": env,
                "ports": ports,
                "volumeMounts": mounts,
                "terminationMessagePath": TERMINATION_LOG,
                "terminationMessagePolicy": "FallbackToLogsOnError",
            }],
        },
    }))
}

/// Kubernetes expands `$(NAME)` in a command, and turns `$$` into `$`.
pub(crate) fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// Refuses a job folder that would end with the pod.
fn check_sharing(spec: &PodSpec, folder: &Path, role: Role) -> Result<()> {
    if gradhive_core::paths::is_remote(folder) {
        return Ok(());
    }
    let mounts = main_container(spec).volume_mounts.iter().flatten();
    let mount = mounts
        .filter(|mount| folder.starts_with(&mount.mount_path))
        .max_by_key(|mount| mount.mount_path.len());
    let volume = mount
        .and_then(|mount| spec.volumes.iter().flatten().find(|volume| volume.name == mount.name));
    let why = match (mount, volume) {
        (Some(mount), _) if mount.read_only == Some(true) => "is in a read-only volume",
        (_, Some(volume)) if volume.empty_dir.is_some() || volume.ephemeral.is_some() => {
            "is in a volume that each pod has for itself"
        }
        (_, Some(_)) => return Ok(()),
        _ => "is in no volume",
    };
    Err(Error::input(format!(
        "--job-dir {} {why} in the pod of {role}, so the pods can't share it; put it under the mount_path of a --volume, or in S3",
        folder.display()
    )))
}

/// A server's or a worker's pod, from its kind's `template`. It has no owner yet.
pub(crate) fn pod(
    template: &PodTemplateSpec,
    (job_spec, name, job_uid): (&JobSpec, &JobName, &str),
    role: Role,
) -> Pod {
    let (mut metadata, mut spec) =
        (template.metadata.clone().unwrap_or_default(), template.spec.clone().unwrap_or_default());
    (metadata.name, metadata.generate_name, metadata.namespace) = (Some(name.of(role)), None, None);
    metadata
        .labels
        .get_or_insert_default()
        .extend(name.pod_labels(role).into_iter().chain([(UID_LABEL.into(), job_uid.into())]));
    metadata.owner_references = None;

    let mut args = Vec::from_iter(
        job_spec.role_flags(role).iter().map(|flag| literal(&flag.to_string_lossy())),
    );
    args.push(format!("--master-timeout={}", MASTER_TIMEOUT.as_secs()));
    let is_plain = job_spec.listen.allow_plaintext;
    args.extend((!is_plain).then(|| format!("--tls-dir={MOUNT}")));
    if job_spec.listens(role) {
        args.extend([format!("--host=$({IP_VARIABLE})"), format!("--port={SERVER_PORT}")]);
        args.extend(is_plain.then(|| "--allow-plaintext".to_owned()));
    }
    spec.containers[0].args = Some(args);
    Pod { metadata, spec: Some(spec), status: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job_spec(job_dir: &str, volume: &str) -> JobSpec {
        let (image_name, volume) = (Some("small".into()), Some(volume.into()));
        JobSpec::new(Settings {
            job_dir: Some(job_dir.into()),
            image_name,
            volume,
            ..Settings::default()
        })
    }

    #[test]
    fn flags_beat_the_template_which_beats_the_defaults() {
        let (dir, name) = (tempfile::tempdir().unwrap(), JobName::new("a").unwrap());
        let mut job_spec = job_spec("/v/$(GRADHIVE_TOKEN)", "claim_name=c,mount_path=/v");
        let template = "spec:\n  restartPolicy: Always\n  securityContext: {runAsUser: 7}\n  containers:\n  - {name: side, image: side}\n  \
                        - {name: mine, env: [{name: A, value: b}], resources: {requests: {cpu: 1, memory: 1Gi}}}";
        std::fs::write(dir.path().join("t"), template).unwrap();
        job_spec.settings.worker_pod_template = Some(dir.path().join("t"));
        job_spec.settings.worker_resource_request = Some("cpu=2,gpu=1".into());
        job_spec.settings.worker_image_name = Some("large".into());

        let template = pod_template(&job_spec, &name, Role::Worker(0)).unwrap();
        let pod = json!(pod(&template, (&job_spec, &name, "uid"), Role::Worker(3)));
        let (spec, own) = (&pod["spec"], &pod["spec"]["containers"][0]);
        assert_eq!(
            (&pod["metadata"]["name"], &pod["metadata"]["labels"]["gradhive/index"]),
            (&json!("a-worker-3"), &json!("3"))
        );
        assert_eq!(
            json!([
                spec["restartPolicy"],
                spec["securityContext"]["runAsUser"],
                spec["securityContext"]["runAsNonRoot"]
            ]),
            json!(["Never", 7, true])
        );
        assert_eq!(
            json!([own["image"], own["env"][2]["name"], spec["initContainers"][0]["image"]]),
            json!(["large", "A", "side"])
        );
        let gpu = "nvidia.com/gpu";
        assert_eq!(
            own["resources"],
            json!({"requests": {"cpu": "2", "memory": "1Gi", gpu: "1"}, "limits": {gpu: "1"}})
        );
        assert_eq!(own["args"][2], "/v/$$(GRADHIVE_TOKEN)");
    }

    #[test]
    fn a_job_folder_must_be_in_a_writable_volume_or_in_s3() {
        let volume = "claim_name=c,mount_path=/v;claim_name=d,mount_path=/v/data,read_only=true";
        let refusal = |folder| {
            pod_template(&job_spec(folder, volume), &JobName::new("a").unwrap(), Role::Master)
                .err()
                .map(|error| error.message)
        };
        assert_eq!((refusal("/v/job"), refusal("s3://bucket/job")), (None, None));
        assert!(refusal("/various/job").unwrap().contains("is in no volume"));
        assert!(refusal("/v/data/job").unwrap().contains("read-only"));
    }
}
