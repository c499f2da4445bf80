//! What a process measures of itself, for its master and for Prometheus.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use gradhive_core::Role;
use gradhive_rpc::proto::Usage;
use parking_lot::Mutex;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use rustix::process::{Resource, getrlimit};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::HttpPort;
use crate::pod::OwnPod;

/// A reading takes several files of `/proc`, and heartbeats may be milliseconds apart.
const FRESH: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Gauge {
    system: System,
    last: Option<(Instant, Usage)>,
    metrics_port: u16,
}

/// Reads this process's memory and CPU time. Clones share their readings.
#[derive(Clone, Default)]
pub struct Probe(Arc<Mutex<Gauge>>);

impl Probe {
    /// As of a moment ago.
    pub fn usage(&self) -> Usage {
        let Gauge { system, last, metrics_port } = &mut *self.0.lock();
        let (at, usage) = last
            .filter(|(at, _)| at.elapsed() < FRESH)
            .unwrap_or_else(|| (Instant::now(), measure(system)));
        *last = Some((at, usage));
        Usage { metrics_port: (*metrics_port).into(), ..usage }
    }

    /// Serves `/metrics` beside `routes`, if there is a `port`. `fill` adds the role's own.
    /// Returns a warning if the port can't be had. Must be called inside a runtime.
    pub fn serve(
        &self,
        (role, host, port): (Role, Option<IpAddr>, Option<u16>),
        routes: Router,
        fill: impl Fn(&mut MetricsSnapshot) + Clone + Send + Sync + 'static,
    ) -> Option<String> {
        let host = host.or(OwnPod::find().map(|pod| pod.any_address()));
        let addr = SocketAddr::new(host.unwrap_or(Ipv4Addr::LOCALHOST.into()), port?);
        let (port, warning) = HttpPort::bind_near(addr, "metrics");
        let probe = self.clone();
        let scrape = move || {
            let mut snapshot = MetricsSnapshot::of(role.parts(), probe.usage());
            fill(&mut snapshot);
            std::future::ready((
                [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
                snapshot.into_text(),
            ))
        };
        if let Some(port) = port {
            tracing::info!("metrics are at http://{}/metrics", port.addr);
            self.0.lock().metrics_port = port.addr.port();
            port.serve(routes.route("/metrics", get(scrape)));
        }
        warning
    }
}

/// Reads the machine's memory and this process's figures anew.
fn refresh(system: &mut System) -> Option<Pid> {
    let own = Pid::from_u32(std::process::id());
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory().with_cpu();
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, wanted);
    (system.total_memory() > 0).then_some(own)
}

/// How much more memory `process` may take under the limits of its container and of `ulimit -v`.
fn allowance(system: &System, process: &Process) -> u64 {
    // A container's own count of free memory leaves out the cache that it could drop.
    let limits = system.cgroup_limits().filter(|all| all.total_memory < system.total_memory());
    let in_container = limits.map(|all| all.total_memory.saturating_sub(all.rss));
    let addresses = getrlimit(Resource::As).current;
    let addresses = addresses.map(|limit| limit.saturating_sub(process.virtual_memory()));
    in_container.into_iter().chain(addresses).min().unwrap_or(u64::MAX)
}

fn measure(system: &mut System) -> Usage {
    let Some(process) = refresh(system).and_then(|own| system.process(own)) else {
        return Usage::default();
    };
    Usage {
        memory_bytes: process.memory(),
        free_bytes: system.available_memory().min(allowance(system, process)),
        cpu_s: process.accumulated_cpu_time() as f64 / 1e3,
        metrics_port: 0,
    }
}

/// How much more memory this process can take, swap included, if the system tells.
pub fn bytes_until_killed() -> Option<u64> {
    let mut system = System::new();
    let process = refresh(&mut system).and_then(|own| system.process(own))?;
    Some((system.available_memory() + system.free_swap()).min(allowance(&system, process)))
}

enum Family {
    Gauge(GaugeVec),
    Counter(CounterVec),
}

/// The metrics of one scrape. Nothing is kept between two, so no series outlives what it measures.
#[derive(Default)]
pub struct MetricsSnapshot {
    registry: Registry,
    families: BTreeMap<&'static str, Family>,
}

impl MetricsSnapshot {
    /// Begins with the metrics that every process has.
    pub fn of((kind, id): (&str, u32), usage: Usage) -> Self {
        let mut snapshot = Self::default();
        let labels =
            [("role", kind), ("id", &id.to_string()), ("version", env!("CARGO_PKG_VERSION"))];
        snapshot.put_with("gradhive_process_info", "Which process this is.", &labels, 1.0);
        snapshot.put(
            "process_resident_memory_bytes",
            "Resident memory.",
            usage.memory_bytes as f64,
        );
        snapshot.put("process_cpu_seconds_total", "CPU time, user and system.", usage.cpu_s);
        let help = "Memory that the machine or the container could still give.";
        snapshot.put("gradhive_free_memory_bytes", help, usage.free_bytes as f64);
        snapshot
    }

    /// Adds a gauge, or a counter if `name` ends in `_total`. With no value, it is left out.
    pub fn put(&mut self, name: &'static str, help: &str, value: impl Into<Option<f64>>) {
        value.into().into_iter().for_each(|value| self.put_with(name, help, &[], value));
    }

    /// The same, for one series of several.
    pub fn put_with(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[(&str, &str)],
        value: f64,
    ) {
        const SOUND: &str = "the names of metrics and labels are constants";
        let (keys, values): (Vec<&str>, Vec<&str>) = labels.iter().copied().unzip();
        let family = self.families.entry(name).or_insert_with(|| {
            if name.ends_with("_total") {
                let counters = CounterVec::new(Opts::new(name, help), &keys).expect(SOUND);
                self.registry.register(Box::new(counters.clone())).expect(SOUND);
                return Family::Counter(counters);
            }
            let gauges = GaugeVec::new(Opts::new(name, help), &keys).expect(SOUND);
            self.registry.register(Box::new(gauges.clone())).expect(SOUND);
            Family::Gauge(gauges)
        });
        match family {
            Family::Gauge(gauges) => gauges.with_label_values(&values).set(value),
            Family::Counter(counters) => counters.with_label_values(&values).inc_by(value),
        }
    }

    /// Adds a metric that keeps its own values, such as a histogram.
    pub fn add(&mut self, metric: impl prometheus::core::Collector + 'static) {
        self.registry.register(Box::new(metric)).expect("no two metrics have one name");
    }

    /// In Prometheus's text format.
    pub fn into_text(self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}
