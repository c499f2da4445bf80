//! What a pod's status means for the job. No clock, lock or socket.

use gradhive_core::{Exit, Member, Role, Stage, printable};
use k8s_openapi::api::core::v1::{
    ContainerStateTerminated, ContainerStatus, Event, Pod, PodCondition,
};
use k8s_openapi::jiff::Timestamp;

use crate::names::CONTAINER;

fn own_status(pod: &Pod) -> Option<&ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == CONTAINER)
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

fn said(text: &Option<String>) -> String {
    printable(text.as_deref().unwrap_or_default())
        .replace('\n', " ")
        .trim()
        .trim_end_matches('.')
        .to_owned()
}

pub(crate) fn termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    own_status(pod)?.state.as_ref()?.terminated.as_ref()
}

/// Whether the role has ended, or will never start.
pub(crate) fn has_ended(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    termination(pod).is_some() || matches!(phase, Some("Succeeded" | "Failed"))
}

/// Whether a pod that doesn't run has heard nothing from its node, if that has lasted.
pub(crate) fn is_unattended(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
        || pod.status.as_ref().is_none_or(|status| status.start_time.is_none())
}

/// Whether a pod should have gone some time ago, as one on a lost node never does.
pub(crate) fn is_overdue(pod: &Pod, now: Timestamp) -> bool {
    const MARGIN_S: i64 = 30;
    pod.metadata
        .deletion_timestamp
        .as_ref()
        .is_some_and(|due| now.as_second() - due.0.as_second() > MARGIN_S)
}

/// How far a pod that hasn't ended is. `event` is the latest about it.
pub(crate) fn member(role: Role, pod: &Pod, event: Option<&Event>) -> Member {
    let kind = role.parts().0;
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
    let at = |stage, hindrance| Member { stage, pid: 0, node: node.cloned(), hindrance };
    if own_status(pod)
        .and_then(|status| status.state.as_ref())
        .is_some_and(|state| state.running.is_some())
    {
        return at(Stage::Running, None);
    }
    if pod.spec.as_ref().is_none_or(|spec| spec.node_name.is_none()) {
        // A pod that is nominated for a node only waits for those that it preempted to go.
        let is_nominated =
            pod.status.as_ref().is_some_and(|status| status.nominated_node_name.is_some());
        let refusal = condition(pod, "PodScheduled")
            .filter(|scheduled| scheduled.status == "False" && !is_nominated);
        return at(Stage::Unplaced, refusal.map(|refusal| {
            let why = said(&refusal.message);
            // The rest is about preemption.
            let why = why.split(". ").next().unwrap_or_default();
            format!("{role} can't be scheduled ({why}); add nodes, or check --{kind}-resource-request, --{kind}-resource-limit, --{kind}-pod-template and --volume")
        }));
    }
    let all = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses])
        .flatten()
        .flatten();
    for (image, waiting) in
        all.filter_map(|status| Some((&status.image, status.state.as_ref()?.waiting.as_ref()?)))
    {
        let (reason, why) = (waiting.reason.as_deref().unwrap_or_default(), said(&waiting.message));
        let hindrance = match reason {
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName" => {
                format!(
                    "{role} can't pull the image {} ({reason}: {why}); check its name, and the template's imagePullSecrets",
                    printable(image)
                )
            }
            "" | "ContainerCreating" | "PodInitializing" => continue,
            _ => format!("{role} can't start ({reason}: {why}); check --{kind}-pod-template"),
        };
        return at(Stage::Broken, Some(hindrance));
    }
    match event.map(|event| (event.type_.as_deref(), said(&event.reason), said(&event.message))) {
        Some((_, reason, _)) if reason == "Pulling" => at(Stage::Pulling, None),
        Some((Some("Warning"), reason, why)) if reason != "FailedScheduling" => {
            let remedy = if reason.contains("Mount") || reason.contains("Volume") {
                "check --volume and the template; all pods must be able to mount it at once, so a claim must be ReadWriteMany"
            } else {
                "see `kubectl describe pod`"
            };
            at(Stage::Starting, Some(format!("{role} can't start ({reason}: {why}); {remedy}")))
        }
        _ => at(Stage::Starting, None),
    }
}

/// Why a pod has ended, or is gone.
pub(crate) fn exit(role: Role, pod: &Pod) -> Exit {
    let ended = |code, preempted, how: String| Exit {
        role,
        code,
        preempted,
        description: format!("{role} {how}"),
    };
    let (end, kind) = (termination(pod), role.parts().0);
    // Its exit code is that of any SIGKILL.
    if end.is_some_and(|end| end.reason.as_deref() == Some("OOMKilled")) {
        let own = pod
            .spec
            .iter()
            .flat_map(|spec| &spec.containers)
            .find(|container| container.name == CONTAINER);
        let limit = own.and_then(|own| own.resources.as_ref()?.limits.as_ref()?.get("memory"));
        return ended(
            None,
            false,
            match limit {
                Some(limit) => format!(
                    "ran out of memory (OOMKilled) at its limit of {}; raise --{kind}-resource-limit",
                    limit.0
                ),
                None => format!(
                    "ran out of memory (OOMKilled) on its node; raise --{kind}-resource-request"
                ),
            },
        );
    }
    // Short of memory or disk, a node evicts the pods that are furthest over their requests.
    if let Some(status) =
        pod.status.as_ref().filter(|status| status.reason.as_deref() == Some("Evicted"))
    {
        return ended(
            None,
            false,
            format!(
                "was evicted by its node ({}); raise --{kind}-resource-request",
                said(&status.message)
            ),
        );
    }
    if let Some(disruption) =
        condition(pod, "DisruptionTarget").filter(|condition| condition.status == "True")
    {
        return ended(None, true, format!("was evicted ({})", said(&disruption.reason)));
    }
    if pod.metadata.deletion_timestamp.is_some() || !has_ended(pod) {
        return ended(None, true, "was deleted".to_owned());
    }
    match (end, pod.status.as_ref().filter(|status| status.reason.is_some())) {
        (_, Some(status)) => ended(
            None,
            false,
            format!("was ended by its node ({}: {})", said(&status.reason), said(&status.message)),
        ),
        (Some(end), _)
            if matches!(end.reason.as_deref(), Some("StartError" | "ContainerCannotRun")) =>
        {
            let remedy = if kind == "worker" {
                "--worker-image-name and --model-zoo"
            } else {
                "--image-name"
            };
            ended(
                Some(end.exit_code),
                false,
                format!("can't be run ({}); check {remedy}", said(&end.message)),
            )
        }
        (Some(end), _) => {
            // The message is the end of its log, of which routine lines begin with the time.
            let last = end
                .message
                .as_deref()
                .and_then(|log| log.lines().next_back())
                .filter(|line| !line.starts_with(|c: char| c.is_ascii_digit()));
            let last =
                last.map_or(String::new(), |line| format!(" (its log ends: {})", printable(line)));
            let code = end.exit_code;
            ended(
                Some(code).filter(|code| *code < 128),
                matches!(code, 130 | 143),
                format!("exited with status {code}{last}"),
            )
        }
        (None, None) => ended(
            None,
            false,
            "failed before it started; check its template's init containers".to_owned(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::spec::typed;

    fn placed(state: serde_json::Value) -> Pod {
        typed(
            json!({"spec": {"nodeName": "n"}, "status": {"containerStatuses": [{"name": CONTAINER, "state": state}]}}),
        )
    }

    #[test]
    fn an_exit_is_read_from_its_reason_before_its_code() {
        let exit = |code, reason| {
            exit(
                Role::Worker(1),
                &placed(json!({"terminated": {"exitCode": code, "reason": reason}})),
            )
        };
        assert!(
            exit(137, "OOMKilled").description.contains("out of memory")
                && exit(143, "Error").preempted
        );
        assert_eq!([exit(137, "Error").code, exit(2, "Error").code], [None, Some(2)]);
        assert!(!exit(143, "OOMKilled").preempted && !exit(137, "Error").preempted);
    }

    #[test]
    fn a_pod_that_fills_its_node_is_to_blame_and_one_that_is_drained_is_not() {
        let evicted = |reason: Option<&str>| {
            let status = json!({"phase": "Failed", "reason": reason, "conditions": [{"type": "DisruptionTarget", "status": "True"}]});
            exit(Role::Worker(0), &typed(json!({"status": status})))
        };
        assert!(!evicted(Some("Evicted")).preempted && evicted(None).preempted);
    }

    #[test]
    fn a_slow_pull_is_no_hindrance_but_a_failed_mount_is() {
        let creating = placed(json!({"waiting": {"reason": "ContainerCreating"}}));
        let after = |kind, reason| {
            member(
                Role::Server(0),
                &creating,
                Some(&typed(json!({"type": kind, "reason": reason}))),
            )
        };
        assert_eq!(
            after("Normal", "Pulling"),
            Member { stage: Stage::Pulling, node: Some("n".into()), ..Member::default() }
        );
        assert!(
            after("Warning", "FailedAttachVolume").hindrance.unwrap().contains("ReadWriteMany")
        );
    }
}
