//! The environment through which a copy learns of the others.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use gradhive_rpc::proto::Copy;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::offer::address;
use crate::request::Request;
use crate::slot::Briefing;
use crate::terms::{CHIEF, WORKER};

/// Holds a [`Pass`].
pub(crate) const PASS_VARIABLE: &str = "GRADHIVE_RENDEZVOUS";
/// Apart, since tools that show an environment hide a value by its name.
pub(crate) const TOKEN_VARIABLE: &str = "GRADHIVE_RENDEZVOUS_TOKEN";

/// What lets a copy call its meeting, with the token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub addr: String,
    pub meeting: u64,
    pub attempt: u32,
    pub copy: u32,
    pub tls_dir: Option<PathBuf>,
    pub silence_s: f64,
}

impl Pass {
    pub(crate) fn new(request: &Request, briefing: &Briefing, copy: u32) -> Self {
        Self {
            addr: briefing.entry.addr.clone(),
            meeting: briefing.meeting,
            attempt: briefing.attempt,
            copy,
            tls_dir: request.network.tls_dir.clone(),
            silence_s: request.silence_timeout.as_secs_f64(),
        }
    }
}

/// `(rank, size)` among the ranked copies: of all, of those on its machine, and of those with its local
/// rank. Last comes its machine's among their machines.
fn layout(copies: &[Copy], own: &Copy) -> Option<[(usize, usize); 4]> {
    let (mut machines, mut local_ranks) = (BTreeMap::new(), Vec::new());
    for copy in copies.iter().filter(|copy| copy.rank.is_some()) {
        let number = machines.len();
        let (_, count) = machines.entry((&copy.machine, &copy.host)).or_insert((number, 0));
        local_ranks.push(*count);
        *count += 1;
    }
    let rank = own.rank? as usize;
    let (machine, count) = machines[&(&own.machine, &own.host)];
    let alike = |these: &[usize]| these.iter().filter(|&&other| other == local_ranks[rank]).count();
    Some([
        (rank, local_ranks.len()),
        (local_ranks[rank], count),
        (alike(&local_ranks[..rank]), alike(&local_ranks)),
        (machine, machines.len()),
    ])
}

/// The variables of the copy at `place`, given those that it would `inherit`. `None` removes one.
pub fn variables(
    request: &Request,
    briefing: &Briefing,
    place: u32,
    inherit: impl Fn(&str) -> Option<String>,
) -> BTreeMap<&'static str, Option<String>> {
    let copies = &briefing.cluster.copies;
    let (own, first) = (&copies[place as usize], &copies[0]);
    let meeting_host = briefing.entry.addr.rsplit_once(':').map_or("", |(host, _)| host);

    // TensorFlow refuses other roles, and would wait for an evaluator.
    let mut cluster = BTreeMap::<_, Vec<_>>::new();
    for copy in copies.iter().filter(|copy| [CHIEF, WORKER, "ps"].contains(&copy.role.as_str())) {
        cluster.entry(&copy.role).or_default().push(address(&copy.host, copy.port));
    }
    let hosts = BTreeSet::from_iter(
        copies.iter().map(|copy| copy.host.as_str()).chain([meeting_host.trim_matches(['[', ']'])]),
    );
    let inherited = Vec::from_iter(["no_proxy", "NO_PROXY"].into_iter().filter_map(&inherit));
    let mut direct = BTreeSet::from_iter(
        inherited
            .iter()
            .flat_map(|list| list.split(','))
            .map(str::trim)
            .filter(|host| !host.is_empty()),
    );
    direct.extend(hosts);
    // Only a lone star means every host.
    let direct =
        if direct.contains("*") { "*".to_owned() } else { Vec::from_iter(direct).join(",") };

    let set = [
        ("GRADHIVE_ROLE", own.role.clone()),
        ("GRADHIVE_INDEX", own.index.to_string()),
        ("GRADHIVE_PORT", own.port.to_string()),
        ("GRADHIVE_ATTEMPT", briefing.attempt.to_string()),
        (
            PASS_VARIABLE,
            serde_json::to_string(&Pass::new(request, briefing, place)).unwrap_or_default(),
        ),
        (TOKEN_VARIABLE, briefing.entry.secret.clone()),
        (
            "TF_CONFIG",
            json!({"cluster": cluster, "task": {"type": own.role, "index": own.index}}).to_string(),
        ),
        ("MASTER_ADDR", first.host.clone()),
        ("MASTER_PORT", first.port.to_string()),
        ("ROLE_NAME", "default".to_owned()),
        ("TORCHELASTIC_RUN_ID", format!("{:016x}", briefing.meeting)),
        ("TORCHELASTIC_RESTART_COUNT", briefing.attempt.to_string()),
        ("TORCHELASTIC_MAX_RESTARTS", request.terms.max_restarts.to_string()),
        // Rank 0 serves PyTorch's store itself.
        ("TORCHELASTIC_USE_AGENT_STORE", "False".to_owned()),
        ("HOROVOD_HOSTNAME", own.host.clone()),
        ("HOROVOD_GLOO_RENDEZVOUS_ADDR", meeting_host.to_owned()),
        ("HOROVOD_GLOO_RENDEZVOUS_PORT", briefing.cluster.gloo_port.to_string()),
        ("no_proxy", direct.clone()),
        ("NO_PROXY", direct),
    ];
    let mut all = BTreeMap::from(set.map(|(name, value)| (name, Some(value))));

    let layout = layout(copies, own);
    let names = [
        [
            ["RANK", "WORLD_SIZE"],
            ["ROLE_RANK", "ROLE_WORLD_SIZE"],
            ["HOROVOD_RANK", "HOROVOD_SIZE"],
        ]
        .as_slice(),
        &[["LOCAL_RANK", "LOCAL_WORLD_SIZE"], ["HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"]],
        &[["HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE"]],
        &[["GROUP_RANK", "GROUP_WORLD_SIZE"]],
    ];
    for (level, pairs) in names.into_iter().enumerate() {
        let (rank, size) = layout.map(|layout| layout[level]).unzip();
        for &[rank_name, size_name] in pairs {
            all.extend(
                [(rank_name, rank), (size_name, size)]
                    .map(|(name, number)| (name, number.map(|number| number.to_string()))),
            );
        }
    }

    all.extend(
        request.terms.gpus_per_worker.map(|_| ("CUDA_VISIBLE_DEVICES", Some(own.gpus.join(",")))),
    );
    let interface = &request.network.interface;
    let neighbours = layout.map_or(1, |[_, (_, on_its_machine), ..]| on_its_machine);
    let threads = match request.allotment.cores {
        Some(cores) => Some(cores as usize / briefing.own.len()),
        None if neighbours > 1 => {
            Some(std::thread::available_parallelism().map_or(1, usize::from) / neighbours)
        }
        None => None,
    };
    let defaults = [
        // Otherwise each of a machine's copies starts a thread for every core.
        ("OMP_NUM_THREADS", threads.map(|threads| threads.max(1).to_string())),
        // A collective that fails then ends its copy, where it would hang.
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", Some("1".to_owned())),
        ("HOROVOD_CONTROLLER", Some("gloo".to_owned())),
        ("HOROVOD_CPU_OPERATIONS", Some("gloo".to_owned())),
        ("HOROVOD_GLOO_IFACE", interface.clone()),
        ("GLOO_SOCKET_IFNAME", interface.clone()),
        ("NCCL_SOCKET_IFNAME", interface.clone()),
        // Output goes to a pipe, where Python would hold it back.
        ("PYTHONUNBUFFERED", Some("1".to_owned())),
    ];
    all.extend(
        defaults.into_iter().filter(|(name, value)| value.is_some() && inherit(name).is_none()),
    );
    all
}
