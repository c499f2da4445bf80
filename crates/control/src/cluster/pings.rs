//! Pings every process that holds a shard. A worker's heartbeat shows that it lives, but not that the
//! others can reach its copy of the model, so in an all-reduce job workers are pinged too.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradhive_core::{ErrorKind, Holder, Result, Role};

use super::membership::{Departure, Loss, Membership};
use crate::config::JobConfig;
use crate::journal::Instance;
use crate::messages::{Action, Ping, PingAnswer};
use crate::outbox::Outbox;

const INTERVAL: Duration = Duration::from_millis(200);
/// Added to the silence timeout for a worker's port, so that its heartbeat, which gives the truer
/// cause, runs out first.
const WORKER_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Target {
    ping: Ping,
    /// When the ping that is under way was sent.
    sent_at: Option<Instant>,
    next_at: Instant,
    answered_at: Instant,
    /// Pings in a row that failed at once, as they do when a port is closed.
    refusals: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Pinger(BTreeMap<Role, Target>);

impl Pinger {
    /// Sends the pings that are due. Each process has at most one under way.
    pub(crate) fn tick(
        &mut self,
        (config, members): (&JobConfig, &Membership),
        outbox: &mut Outbox,
        now: Instant,
    ) {
        // A server in `--ps-addrs` is whichever process answers there.
        let named = (0..).map(Role::Server).zip(&config.server_addrs);
        let servers = members.servers.all().map(|(id, instance)| (Role::Server(id), instance));
        let known = servers.chain(members.replicas()).map(|(role, own)| (role, &own.addr));
        let addrs = BTreeMap::from_iter(known.chain(named));
        self.0.retain(|role, _| addrs.contains_key(role));
        for (role, addr) in addrs {
            let incarnation = members.instance(role).map_or(0, |instance| instance.incarnation);
            let ping = Ping { to: Holder { role, addr: addr.clone() }, incarnation };
            if self.0.get(&role).is_none_or(|target| target.ping != ping) {
                let (sent_at, refusals) = (None, 0);
                self.0.insert(
                    role,
                    Target { ping, sent_at, next_at: now, answered_at: now, refusals },
                );
            }
            let target = self.0.get_mut(&role).expect("it was just added");
            if target.sent_at.is_none() && now >= target.next_at {
                target.sent_at = Some(now);
                outbox.push(Action::Ping(target.ping.clone()));
            }
        }
    }

    /// Takes the outcome of `ping`. Fails if a server in `--ps-addrs` belongs to another job.
    /// `is_launched` says whether a launcher would notice the end of that process.
    pub(crate) fn receive(
        &mut self,
        (ping, outcome): (Ping, Result<PingAnswer>),
        (config, members): (&JobConfig, &mut Membership),
        is_launched: bool,
        now: Instant,
    ) -> Result<()> {
        let Holder { role, addr } = ping.to.clone();
        let Some(target) = self.0.get_mut(&role).filter(|target| target.ping == ping) else {
            return Ok(());
        };
        let took = now.saturating_duration_since(target.sent_at.take().unwrap_or(now));
        let answered = outcome.as_ref().is_ok_and(|answer| answer.incarnation == ping.incarnation);
        target.next_at = now + INTERVAL;
        target.answered_at = if answered { now } else { target.answered_at };
        target.refusals = if answered || took >= INTERVAL { 0 } else { target.refusals + 1 };
        let is_same = |members: &Membership| {
            members.instance(role).is_some_and(|own| own.incarnation == ping.incarnation)
        };

        let Role::Server(id) = role else {
            // Every step waits for every worker, so one that no launcher watches is given up on as soon
            // as its port is closed. If it lives, it joins again.
            let is_closed = target.refusals >= 2 && !is_launched;
            let is_silent = now - target.answered_at > config.silence_timeout.0 + WORKER_GRACE;
            if (is_closed || is_silent) && is_same(members) {
                let cause = format!("{role} stopped answering at {addr}");
                let loss = Loss::new(role, Departure::Crashed, cause);
                members.lose(Loss { may_linger: true, ..loss }, now);
            }
            return Ok(());
        };
        members.servers.note_ping(id, ping.incarnation, answered, now);
        // With other copies at hand, a server that no launcher watches isn't waited for either.
        let is_spare = config.settings.ps_replicas > 1
            && members.serving().is_some_and(|all| all.outlives(|other| other == role));
        if target.refusals >= 2 && !is_launched && is_spare && is_same(members) {
            let cause = format!("{role} stopped answering at {addr}");
            members.lose(Loss::new(role, Departure::Vanished, cause), now);
        }
        let is_named = !config.server_addrs.is_empty();
        match outcome {
            Ok(PingAnswer { incarnation, pid, leaving })
                if is_named || (answered && is_same(members)) =>
            {
                let offer = (id, Instance { addr, incarnation, pid }, leaving);
                // A refusal needs no reply here. The next ping tries again.
                let _ = members.register_server(offer, "was restarted", now);
                Ok(())
            }
            Err(refusal) if is_named && refusal.kind == ErrorKind::Input => Err(refusal),
            _ => Ok(()),
        }
    }
}
