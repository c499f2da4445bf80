//! Which pod is each role, from news that may be late, repeated or lost. No clock, lock or socket.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use gradhive_core::{Exit, Member, Role, Stage};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::ResourceExt;

use crate::api::Refusal;
use crate::condition;
use crate::names::role_of;

/// Late news of a pod is told by its UID, and comes within seconds.
const MAX_BURIED: usize = 16_384;

/// What the master hears from Kubernetes.
#[derive(Debug)]
pub(crate) enum News {
    /// From the watch.
    Changed(Pod),
    Deleted(Pod),
    /// All the job's pods, after the watch was begun or lost.
    Listed(Vec<Pod>),
    /// The answer to a creation, which may come after later news.
    Created(Pod),
    Refused(Role, Refusal),
    /// The latest event of the pod with this UID.
    Remarked(String, Event),
}

#[derive(Debug, Default)]
struct Slot {
    /// Absent until it has been created.
    pod: Option<Pod>,
    refusal: Option<Refusal>,
    event: Option<Event>,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    slots: BTreeMap<Role, Slot>,
    buried: VecDeque<String>,
    exits: VecDeque<Exit>,
    /// Ended pods, whose names are needed again.
    remains: Vec<Pod>,
}

impl Ledger {
    /// `role` is being created.
    pub(crate) fn expect(&mut self, role: Role) {
        self.slots.entry(role).or_default();
    }

    /// Gives up on creating `role`.
    pub(crate) fn withdraw(&mut self, role: Role) {
        if self.is_expected(role) {
            self.slots.remove(&role);
            self.exits.push_back(Exit {
                role,
                code: None,
                preempted: true,
                description: format!("{role} was withdrawn"),
            });
        }
    }

    /// Whether `role` is wanted, and has no pod yet.
    pub(crate) fn is_expected(&self, role: Role) -> bool {
        self.slots.get(&role).is_some_and(|slot| slot.pod.is_none())
    }

    pub(crate) fn pod(&self, role: Role) -> Option<&Pod> {
        self.slots.get(&role)?.pod.as_ref()
    }

    /// A role is a member until its exit has been taken.
    pub(crate) fn members(&self) -> BTreeMap<Role, Member> {
        let member = |role, slot: &Slot| match (&slot.pod, &slot.refusal) {
            (Some(pod), _) => condition::member(role, pod, slot.event.as_ref()),
            (None, None) => Member::default(),
            (None, Some(refusal)) => {
                let stage = match () {
                    () if refusal.is_quota() => Stage::Unplaced,
                    () if refusal.is_transient() || refusal.code() == Some(409) => Stage::Starting,
                    () => Stage::Broken,
                };
                Member {
                    stage,
                    hindrance: Some(format!("{role} can't be created. {refusal}")),
                    ..Member::default()
                }
            }
        };
        let ended = self
            .exits
            .iter()
            .map(|exit| (exit.role, Member { stage: Stage::Starting, ..Member::default() }));
        ended.chain(self.slots.iter().map(|(&role, slot)| (role, member(role, slot)))).collect()
    }

    pub(crate) fn take_exit(&mut self) -> Option<Exit> {
        self.exits.pop_front()
    }

    /// The pods to delete.
    pub(crate) fn take_remains(&mut self) -> Vec<Pod> {
        std::mem::take(&mut self.remains)
    }

    pub(crate) fn hear(&mut self, news: News) {
        match news {
            News::Changed(pod) => self.update(pod, false),
            News::Deleted(pod) => self.update(pod, true),
            News::Created(pod) if role_of(&pod).is_some_and(|role| self.pod(role).is_none()) => {
                self.update(pod, false)
            }
            News::Created(_) => {}
            News::Listed(pods) => {
                let listed = BTreeSet::from_iter(pods.iter().map(ResourceExt::uid));
                let known = self.slots.values().filter_map(|slot| slot.pod.clone());
                let gone = Vec::from_iter(known.filter(|pod| !listed.contains(&pod.uid())));
                // One may have been created after the list was made, so each is deleted too.
                self.remains.extend(gone.iter().cloned());
                gone.into_iter().for_each(|pod| self.update(pod, true));
                pods.into_iter().for_each(|pod| self.update(pod, false));
            }
            News::Refused(role, refusal) => self
                .slots
                .get_mut(&role)
                .into_iter()
                .for_each(|slot| slot.refusal = Some(refusal.clone())),
            News::Remarked(uid, event) => {
                let is_about = |slot: &&mut Slot| {
                    slot.pod.as_ref().is_some_and(|pod| pod.metadata.uid.as_ref() == Some(&uid))
                };
                if let Some(slot) = self.slots.values_mut().find(is_about) {
                    slot.event = Some(event);
                }
            }
        }
    }

    fn update(&mut self, pod: Pod, is_gone: bool) {
        let (Some(role), Some(uid)) = (role_of(&pod), pod.uid()) else { return };
        if self.buried.contains(&uid) {
            return;
        }
        // Two pods can't have one name. The news is old, or else the watch has yet to report the known one gone.
        if self.pod(role).is_some_and(|known| known.uid() != pod.uid()) {
            return;
        }
        if !is_gone && !condition::has_ended(&pod) {
            self.slots.entry(role).or_default().pod = Some(pod);
            return;
        }
        if self.slots.remove(&role).is_some() {
            self.exits.push_back(condition::exit(role, &pod));
        }
        self.buried.truncate(MAX_BURIED);
        self.buried.push_front(uid);
        self.remains.extend((!is_gone).then_some(pod));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::JobName;

    /// One role's name in a cluster, with the news that is on its way.
    #[derive(Default)]
    struct World {
        ledger: Ledger,
        pod: Option<Pod>,
        created: u32,
        watch: VecDeque<News>,
        answers: Vec<News>,
        deletions: Vec<Option<String>>,
        exits: u32,
    }

    const ROLE: Role = Role::Worker(0);

    impl World {
        fn delete(&mut self) {
            self.watch.extend(self.pod.take().map(News::Deleted));
        }

        fn act(&mut self, action: u8) {
            match action {
                0 if self.ledger.members().is_empty() => self.ledger.expect(ROLE),
                1 if self.ledger.is_expected(ROLE)
                    && self.pod.is_none()
                    && self.answers.is_empty() =>
                {
                    self.created += 1;
                    let labels = JobName::new("a").unwrap().pod_labels(ROLE);
                    let pod: Pod = crate::spec::typed(
                        json!({"metadata": {"uid": self.created.to_string(), "labels": labels}}),
                    );
                    self.answers.push(News::Created(pod.clone()));
                    self.watch.push_back(News::Changed(pod.clone()));
                    self.pod = Some(pod);
                }
                2 => self.watch.pop_front().into_iter().for_each(|news| self.ledger.hear(news)),
                3 => self.answers.pop().into_iter().for_each(|news| self.ledger.hear(news)),
                4 => self.exits += u32::from(self.ledger.take_exit().is_some()),
                5 if self
                    .deletions
                    .pop()
                    .is_some_and(|uid| self.pod.as_ref().is_some_and(|pod| pod.uid() == uid)) =>
                {
                    self.delete()
                }
                6 => self.delete(),
                7 => {
                    if let Some(pod) = &mut self.pod {
                        pod.status.get_or_insert_default().phase = Some("Failed".into());
                        self.watch.push_back(News::Changed(pod.clone()));
                    }
                }
                8 => self.relist(),
                _ => {}
            }
            self.deletions.extend(self.ledger.take_remains().iter().map(ResourceExt::uid));
        }

        fn relist(&mut self) {
            self.watch = [News::Listed(self.pod.iter().cloned().collect())].into();
        }

        fn settle(&mut self) {
            (0..300).for_each(|_| (0..6).for_each(|action| self.act(action)));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn whatever_news_is_late_or_lost_the_role_ends_up_with_one_live_pod(actions in prop::collection::vec(0..9u8, 0..80)) {
            let mut world = World::default();
            actions.into_iter().for_each(|action| world.act(action));
            world.settle();
            // The launcher lists again from time to time.
            world.relist();
            world.settle();
            prop_assert!(world.pod.as_ref().is_some_and(|pod| !condition::has_ended(pod)));
            prop_assert_eq!(world.ledger.pod(ROLE), world.pod.as_ref());
            prop_assert!(world.exits < world.created);
        }
    }
}
