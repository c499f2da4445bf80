//! Calls to Kubernetes: each has a deadline, and each failure a remedy.

use std::fmt::Debug;
use std::time::Duration;

use backoff::ExponentialBackoffBuilder;
use backoff::backoff::Backoff;
use gradhive_core::{Error, Result, printable, quoted};
use k8s_openapi::api::core::v1::Event;
use kube::api::{ListParams, PostParams};
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};
use serde::Serialize;
use serde::de::DeserializeOwned;

const DEADLINE: Duration = Duration::from_secs(15);
/// The API server ends each watch after this, and it is begun again.
pub(crate) const WATCH_SECONDS: u32 = 20;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("Kubernetes refuses: {message}{}", remedy(*code, message))]
    Answered { code: u16, message: String },
    #[error("Kubernetes doesn't answer ({0}); check the kubeconfig, and that the cluster is up")]
    Unanswered(String),
}

/// Kubernetes answers 403 for a quota, a missing right and a policy alike, so only its words tell them apart.
fn is_quota(message: &str) -> bool {
    message.contains("exceeded quota")
}

fn remedy(code: u16, message: &str) -> &'static str {
    match code {
        401 => "; log in again",
        403 if is_quota(message) => "; ask for less, or raise the namespace's quota",
        403 if message.contains("failed quota") => "; give each role a resource request and limit",
        403 if message.contains(" cannot ") || message.contains("RBAC") => {
            "; ask for the rights in deploy/user-role.yaml"
        }
        400 | 403 | 422 => "; check the Kubernetes flags and the pod templates",
        404 if message.starts_with("namespaces ") => "; check --namespace",
        _ => "",
    }
}

impl Refusal {
    pub(crate) fn code(&self) -> Option<u16> {
        if let Self::Answered { code, .. } = self { Some(*code) } else { None }
    }

    pub(crate) fn is_quota(&self) -> bool {
        matches!(self, Self::Answered { code: 403, message } if is_quota(message))
    }

    /// Whether the same call may well work later.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.code(), None | Some(429 | 500..)) || self.is_race_for_quota()
    }

    /// Each new object is counted in the namespace's quota, and of two calls that count at once one fails.
    fn is_race_for_quota(&self) -> bool {
        matches!(self, Self::Answered { code: 409, message } if message.contains("on resourcequotas"))
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        if refusal.is_transient() { Self::failed(refusal) } else { Self::input(refusal) }
    }
}

/// Makes one attempt.
pub(crate) async fn call<T>(attempt: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
    match tokio::time::timeout(DEADLINE, attempt).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => {
            Err(Refusal::Answered { code: status.code, message: printable(&status.message) })
        }
        Ok(Err(error)) => Err(Refusal::Unanswered(printable(&gradhive_rpc::root_cause(&error)))),
        Err(_) => Err(Refusal::Unanswered(format!("no answer in {DEADLINE:?}"))),
    }
}

/// Creates `object`. It tries again after a lost race for the quota, which has created nothing.
pub(crate) async fn create<K: Clone + Debug + Serialize + DeserializeOwned>(
    all: &Api<K>,
    params: &PostParams,
    object: &K,
) -> Result<K, Refusal> {
    let mut pauses = ExponentialBackoffBuilder::new()
        .with_initial_interval(Duration::from_millis(50))
        .with_max_elapsed_time(Some(DEADLINE))
        .build();
    loop {
        match (call(all.create(params, object)).await, pauses.next_backoff()) {
            (Err(refusal), Some(pause)) if refusal.is_race_for_quota() => {
                tokio::time::sleep(pause).await
            }
            (outcome, _) => return outcome,
        }
    }
}

/// A client for this pod's account. A connection that is silent for longer than a watch lasts is dead.
pub(crate) fn connect_from_pod() -> Result<Client> {
    let unusable = |error: &dyn std::error::Error| {
        let why = gradhive_rpc::root_cause(error);
        Error::input(format!(
            "the master can't use its service account ({why}); check --master-pod-template"
        ))
    };
    let mut config = Config::incluster().map_err(|e| unusable(&e))?;
    config.read_timeout = Some(Duration::from_secs((WATCH_SECONDS + 3).into()));
    config.connect_timeout = Some(DEADLINE / 3);
    Client::try_from(config).map_err(|e| unusable(&e))
}

/// A client for the kubeconfig's `context`. Its default namespace is `namespace`.
pub(crate) async fn connect(context: Option<&str>, namespace: Option<&str>) -> Result<Client> {
    let found = match context {
        None => Config::infer().await.map_err(|e| gradhive_rpc::root_cause(&e)),
        Some(context) => {
            let options =
                KubeConfigOptions { context: Some(context.to_owned()), ..Default::default() };
            Config::from_kubeconfig(&options).await.map_err(|e| e.to_string())
        }
    };
    // Only the first line: the rest may quote the file.
    let unusable = |why: String| {
        let why = printable(why.lines().next().unwrap_or_default());
        Error::input(format!(
            "there is no kubeconfig to use ({why}); set KUBECONFIG, and check any --kube-context"
        ))
    };
    let mut config = found.map_err(unusable)?;
    if let Some(namespace) = namespace {
        if !crate::names::is_dns_label(namespace) {
            return Err(Error::input(format!(
                "--namespace {} is no namespace's name",
                quoted(namespace)
            )));
        }
        config.default_namespace = namespace.to_owned();
    }
    Client::try_from(config).map_err(|e| unusable(e.to_string()))
}

/// The latest thing that Kubernetes has said of the object with `uid`, if that can be learnt.
pub(crate) async fn latest_event(client: &Client, uid: &str) -> Option<Event> {
    let about = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
    let events = call(Api::<Event>::default_namespaced(client.clone()).list(&about)).await.ok()?;
    // The scheduler's come first and have no such time. Within a second, names are in order.
    events
        .into_iter()
        .max_by_key(|event| (event.last_timestamp.clone(), event.metadata.name.clone()))
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use axum::http::StatusCode;
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    const RACE: &str =
        "Operation cannot be fulfilled on resourcequotas \"team\": the object has been modified";

    /// Creates an object on a server that first answers with each of `conflicts`.
    async fn create_after(conflicts: Vec<&'static str>) -> Result<ConfigMap, Refusal> {
        let left = Arc::new(Mutex::new(conflicts.into_iter()));
        let answer = move |object: String| async move {
            let Some(message) = left.lock().unwrap().next() else {
                return (StatusCode::CREATED, object);
            };
            let status =
                json!({"kind": "Status", "status": "Failure", "code": 409, "message": message});
            (StatusCode::CONFLICT, status.to_string())
        };
        let client = Client::new(axum::Router::new().fallback(answer), "team");
        create(&Api::default_namespaced(client), &PostParams::default(), &ConfigMap::default())
            .await
    }

    #[tokio::test]
    async fn a_lost_race_for_the_quota_is_tried_again_and_no_other_conflict_is() {
        assert!(create_after(vec![RACE; 3]).await.is_ok());
        let refusal =
            create_after(vec![RACE, "configmaps \"a\" already exists"]).await.unwrap_err();
        assert_eq!(Error::from(refusal).exit_code(), 2);
        assert_eq!(
            Error::from(Refusal::Answered { code: 409, message: RACE.into() }).exit_code(),
            1
        );
    }
}
