//! Servers and workers as pods. Every call to Kubernetes is made in the background, and side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use gradhive_core::{Exit, Member, Result, Role, Stage};
use gradhive_launch::{Launcher, LocalBoxFuture};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::api::{self, Refusal};
use crate::ledger::{Ledger, News};
use crate::names::uid_selector;
use crate::{MasterPod, condition};

const CALLS_IN_FLIGHT: usize = 32;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The pods are listed this often, whatever the watch says.
const RELIST_INTERVAL: Duration = Duration::from_secs(300);
const EVENTS_INTERVAL: Duration = Duration::from_secs(3);
/// Of pods that are slow to start, this many are asked about at a time.
const EVENTS_PODS: usize = 8;
/// A pull that takes longer no longer excuses a pod.
const LONGEST_PULL: Duration = Duration::from_secs(1800);
/// For pods that were told of the job's end to write their logs and exit.
const EXIT_GRACE: Duration = Duration::from_secs(3);
const REMOVAL_WAIT: Duration = Duration::from_secs(60);

/// What a background call needs.
#[derive(Clone)]
struct Caller {
    api: Api<Pod>,
    news: mpsc::Sender<News>,
    permits: Arc<Semaphore>,
}

impl Caller {
    async fn call<T>(&self, attempt: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
        let _permit = self.permits.acquire().await;
        api::call(attempt).await
    }

    /// Tries until it works or is aborted: a quota may free up, and rights may be granted.
    async fn create(self, role: Role, pod: Pod) {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.call(self.api.create(&PostParams::default(), &pod)).await {
                Ok(pod) => return drop(self.news.send(News::Created(pod)).await),
                // The pod before it is on its way out.
                Err(refusal) if refusal.code() == Some(409) && pause < LONGEST_PAUSE => {}
                Err(refusal) => drop(self.news.send(News::Refused(role, refusal)).await),
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Deletes this very pod, and never a later one of its name.
    async fn delete(self, pod: Pod, grace_period_seconds: Option<u32>) {
        let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
        let params = DeleteParams { grace_period_seconds, preconditions, ..Default::default() };
        while let Err(refusal) = self.call(self.api.delete(&pod.name_any(), &params)).await {
            if matches!(refusal.code(), Some(404 | 409)) {
                break;
            }
            tracing::warn!("can't delete {}. {refusal}", pod.name_any());
            sleep(LONGEST_PAUSE).await;
        }
    }

    async fn watch(self, selector: String) {
        let config = watcher::Config::default().labels(&selector).timeout(api::WATCH_SECONDS);
        loop {
            let (mut events, mut listed) =
                (watcher(self.api.clone(), config.clone()).boxed(), Vec::new());
            let relist_at = Instant::now() + RELIST_INTERVAL;
            while let Ok(Some(event)) = timeout_at(relist_at, events.next()).await {
                let news = match event {
                    Ok(watcher::Event::Apply(pod)) => News::Changed(pod),
                    Ok(watcher::Event::Delete(pod)) => News::Deleted(pod),
                    Ok(watcher::Event::InitDone) => News::Listed(std::mem::take(&mut listed)),
                    Ok(watcher::Event::Init) => {
                        listed.clear();
                        continue;
                    }
                    Ok(watcher::Event::InitApply(pod)) => {
                        listed.push(pod);
                        continue;
                    }
                    Err(error) => {
                        tracing::warn!(
                            "lost the watch on the pods, and will list them again: {}",
                            gradhive_rpc::root_cause(&error)
                        );
                        sleep(LONGEST_PAUSE / 2).await;
                        break;
                    }
                };
                let _ = self.news.send(news).await;
            }
        }
    }

    async fn ask_about(self, uid: String) {
        if let Some(event) = api::latest_event(&self.api.clone().into_client(), &uid).await {
            let _ = self.news.send(News::Remarked(uid, event)).await;
        }
    }
}

/// The servers and workers of a Job.
struct Pods {
    master: MasterPod,
    caller: Caller,
    news: mpsc::Receiver<News>,
    ledger: Ledger,
    /// The watch, creations and questions. They end when this is dropped.
    tasks: JoinSet<()>,
    deletions: JoinSet<()>,
    creations: BTreeMap<Role, AbortHandle>,
    /// UIDs, so that each pod is killed once.
    killed: BTreeSet<Option<String>>,
    /// By UID, since when each pod that has a node has been waiting to run.
    placed: BTreeMap<String, Instant>,
    /// When slow pods are next asked about, and how many have been.
    asking: (Instant, usize),
    /// The number of servers that the disruption budget was last set for, and the task that sets it.
    budget: Option<(u32, AbortHandle)>,
}

impl MasterPod {
    /// Starts to watch the job's pods. Must be called inside a runtime.
    pub fn adopt(&self) -> impl Launcher + use<> {
        let mut own = self.clone();
        let found = std::mem::take(&mut own.found);
        Pods::adopt(own, found)
    }
}

impl Pods {
    /// Takes over the `found` pods, which an earlier master left.
    fn adopt(master: MasterPod, found: Vec<Pod>) -> Self {
        let (sender, news) = mpsc::channel(1024);
        let api = Api::default_namespaced(master.client.clone());
        let (caller, mut tasks) = (
            Caller { api, news: sender, permits: Semaphore::new(CALLS_IN_FLIGHT).into() },
            JoinSet::new(),
        );
        tasks.spawn(caller.clone().watch(uid_selector(&master.own.job_uid)));
        let (ledger, deletions, creations, killed, placed) = Default::default();
        let asking = (Instant::now() + EVENTS_INTERVAL, 0);
        let mut pods = Self {
            master,
            caller,
            news,
            ledger,
            tasks,
            deletions,
            creations,
            killed,
            placed,
            asking,
            budget: None,
        };
        pods.hear(News::Listed(found));
        pods
    }

    fn hear(&mut self, news: News) {
        self.ledger.hear(news);
        for pod in self.ledger.take_remains() {
            self.deletions.spawn(self.caller.clone().delete(pod, Some(0)));
        }
        // The watch may show a pod whose creation was never answered.
        self.creations.retain(|&role, task| {
            let is_needed = self.ledger.is_expected(role);
            (!is_needed).then(|| task.abort());
            is_needed
        });
        while self.tasks.try_join_next().or_else(|| self.deletions.try_join_next()).is_some() {}
    }

    fn delete(&mut self, role: Role, grace_period_seconds: Option<u32>) {
        match self.ledger.pod(role) {
            Some(pod) if grace_period_seconds.is_some() && !self.killed.insert(pod.uid()) => {}
            Some(pod) => drop(
                self.deletions.spawn(self.caller.clone().delete(pod.clone(), grace_period_seconds)),
            ),
            None => {
                self.creations.remove(&role).inspect(|task| task.abort());
                self.ledger.withdraw(role);
            }
        }
    }

    /// Only events say why a pod that has a node doesn't start.
    fn ask_about_slow_pods(&mut self) {
        let members = self.ledger.members().into_iter();
        let slow =
            members.filter(|(_, member)| matches!(member.stage, Stage::Starting | Stage::Pulling));
        let uids = Vec::from_iter(slow.filter_map(|(role, _)| self.ledger.pod(role)?.uid()));
        for at in (self.asking.1..).take(EVENTS_PODS.min(uids.len())) {
            self.tasks.spawn(self.caller.clone().ask_about(uids[at % uids.len()].clone()));
        }
        self.asking = (Instant::now() + EVENTS_INTERVAL, self.asking.1 + EVENTS_PODS);
        let live = BTreeSet::from_iter(
            self.ledger.members().into_keys().filter_map(|role| Some(self.ledger.pod(role)?.uid())),
        );
        self.killed.retain(|uid| live.contains(uid));
    }

    /// A lost node passes for ready for most of a minute, so a replacement may well be put there.
    fn replace_stranded_pods(&mut self) {
        let (now, before) = (Instant::now(), std::mem::take(&mut self.placed));
        for (role, member) in self.ledger.members() {
            let Some(pod) = self
                .ledger
                .pod(role)
                .filter(|_| !matches!(member.stage, Stage::Unplaced | Stage::Running))
            else {
                continue;
            };
            let uid = pod.uid().unwrap_or_default();
            let since = before.get(&uid).copied().unwrap_or(now);
            if now - since > self.master.silence() && condition::is_unattended(pod) {
                tracing::warn!("{role} has had no word from its node, and is replaced");
                self.kill(role);
            }
            self.placed.insert(uid, since);
        }
    }

    async fn all_gone(&mut self, delete: impl Fn(&Member) -> bool) {
        while !self.ledger.members().is_empty() {
            // Again each time, since a pod whose creation was aborted may appear all the same.
            for (role, _) in self.ledger.members().into_iter().filter(|(_, member)| delete(member))
            {
                self.kill(role);
            }
            let _ = timeout(FIRST_PAUSE, self.next_exit()).await;
        }
    }
}

impl Launcher for Pods {
    fn members(&self) -> BTreeMap<Role, Member> {
        let mut members = self.ledger.members();
        for (role, member) in
            members.iter_mut().filter(|(_, member)| member.stage == Stage::Pulling)
        {
            let since = self.ledger.pod(*role).and_then(|pod| self.placed.get(&pod.uid()?));
            if since.is_some_and(|since| since.elapsed() > LONGEST_PULL) {
                (member.stage, member.hindrance) = (
                    Stage::Starting,
                    Some(format!(
                        "{role} has been pulling its image for {LONGEST_PULL:?}; check the registry"
                    )),
                );
            }
        }
        members
    }

    fn start(&mut self, role: Role) -> Result<()> {
        let pod = self.master.pod_of(role);
        tracing::info!("creating the pod {}", pod.name_any());
        self.ledger.expect(role);
        self.creations.insert(role, self.tasks.spawn(self.caller.clone().create(role, pod)));
        Ok(())
    }

    fn note_servers(&mut self, in_use: u32) {
        if in_use > 0 && self.budget.as_ref().is_none_or(|(known, _)| *known != in_use) {
            let task = self.tasks.spawn(self.master.clone().fit_budget(in_use));
            self.budget.replace((in_use, task)).inspect(|(_, earlier)| earlier.abort());
        }
    }

    fn terminate(&mut self, role: Role) {
        self.delete(role, None);
    }

    /// Its name is free at once, even if its node is lost. Should it live on, its generation has passed.
    fn kill(&mut self, role: Role) {
        self.delete(role, Some(0));
    }

    fn next_exit(&mut self) -> LocalBoxFuture<'_, Exit> {
        Box::pin(async {
            loop {
                if let Some(exit) = self.ledger.take_exit() {
                    return exit;
                }
                if Instant::now() >= self.asking.0 {
                    self.replace_stranded_pods();
                    self.ask_about_slow_pods();
                }
                if let Ok(Some(news)) = timeout_at(self.asking.0, self.news.recv()).await {
                    self.hear(news);
                }
            }
        })
    }

    fn end(&mut self) -> LocalBoxFuture<'_, ()> {
        Box::pin(async {
            let was_creating = !self.creations.is_empty();
            let _ =
                timeout(EXIT_GRACE, self.all_gone(|member| member.stage != Stage::Running)).await;
            let removed = async {
                self.all_gone(|_| true).await;
                if was_creating {
                    let _ = timeout(EXIT_GRACE / 3, self.next_exit()).await;
                    self.all_gone(|_| true).await;
                }
                while self.deletions.join_next().await.is_some() {}
            };
            if timeout(REMOVAL_WAIT, removed).await.is_err() {
                tracing::warn!("some pods could not be deleted; deleting the Job removes them");
            }
        })
    }
}
