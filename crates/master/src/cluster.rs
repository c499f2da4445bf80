//! The master's calls to all servers at once.

use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use gradhive_core::{Applied, Error, Result, ServerId, StepSet};
use gradhive_model::internal::Reshaping;
use gradhive_rpc::{CallError, ServerClient, Servers, ShardConfig, from_json, proto, to_json};
use gradhive_storage::{ShardFile, Unusable};
use serde::de::DeserializeOwned;
use tonic::{Code, Response, Status};

const DEADLINE: Duration = Duration::from_secs(10);
/// Loading frees the last model, and allocates the whole dense share.
const LOAD_DEADLINE: Duration = Duration::from_secs(120);

/// Where the servers stand.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reading {
    /// The server that is furthest behind.
    pub least: Applied,
    /// The steps that any has applied.
    pub anywhere: StepSet,
    /// The steps of each.
    pub each: Vec<StepSet>,
    /// The lanes that have pushed the step after those to every server.
    pub held_lanes: Vec<u32>,
    /// For each table, over all servers.
    pub rows: Vec<u64>,
    /// Over all servers.
    pub staleness: proto::Staleness,
}

impl Reading {
    fn of(each: Vec<Applied>) -> Self {
        let mut anywhere = StepSet::default();
        each.iter().for_each(|applied| anywhere.merge(&applied.steps));
        let least =
            each.iter().min_by_key(|applied| applied.version()).cloned().unwrap_or_default();
        Self {
            least,
            anywhere,
            each: each.into_iter().map(|applied| applied.steps).collect(),
            ..Self::default()
        }
    }

    /// Whether all have applied the same steps.
    pub(crate) fn is_aligned(&self) -> bool {
        self.least.version() == self.anywhere.count()
    }

    /// The lowest step that some server lacks.
    pub(crate) fn floor(&self) -> u64 {
        self.each.iter().map(StepSet::floor).min().unwrap_or(0)
    }

    /// The runs of steps below `end` that some server lacks.
    pub(crate) fn lacking(&self, end: u64) -> Vec<(u64, u64)> {
        let gaps = self.each.iter().flat_map(|steps| steps.gaps(0..end));
        StepSet::from(gaps.map(|gap| (gap.start, gap.end)).collect::<Vec<_>>()).into()
    }
}

/// Makes a call to each server, and returns the answers by id.
async fn ask<T, F>(
    servers: &Servers,
    deadline: Duration,
    attempt: impl Fn(ServerId, ServerClient) -> F,
) -> Result<Vec<T>, CallError>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let attempt = &attempt;
    let calls =
        servers.iter().map(|(id, peer)| peer.call(deadline, move |client| attempt(id, client)));
    Ok(try_join_all(calls).await?.into_iter().map(Response::into_inner).collect())
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    from_json(json).map_err(|status| {
        Error::failed(format!("a server's answer is garbled: {}", status.message()))
    })
}

fn text(folder: &Path) -> String {
    folder.to_string_lossy().into_owned()
}

/// Gives the servers an empty model. Each gets `config` with its own id.
pub(crate) async fn load(servers: &Servers, config: &ShardConfig) -> Result<()> {
    let generation = servers.generation().0;
    ask(servers, LOAD_DEADLINE, |server, mut client| async move {
        let config_json = to_json(&ShardConfig { server, ..config.clone() });
        client.load(proto::LoadRequest { generation, config_json }).await
    })
    .await?;
    Ok(())
}

/// Moves whatever the servers hold to their generation, and asks what that is.
pub(crate) async fn adopt(servers: &Servers) -> Result<Vec<proto::AdoptResponse>> {
    let request = proto::AdoptRequest { generation: servers.generation().0 };
    Ok(ask(servers, DEADLINE, |_, mut client| async move { client.adopt(request).await }).await?)
}

/// Makes the replicas one group. Those that `need_copy` first take the model of the first.
pub(crate) async fn regroup(replicas: &Servers, need_copy: &[bool]) -> Result<()> {
    const COPY_DEADLINE: Duration = Duration::from_secs(3600);
    let addrs = &Vec::from_iter(replicas.iter().map(|(_, peer)| peer.addr()));
    let generation = replicas.generation().0;
    ask(replicas, COPY_DEADLINE, |ServerId(rank), mut client| async move {
        let copy = need_copy[rank as usize];
        client.regroup(proto::RegroupRequest { generation, addrs: addrs.clone(), rank, copy }).await
    })
    .await?;
    Ok(())
}

/// Has the servers read the checkpoint in `folder`.
pub(crate) async fn restore(
    servers: &Servers,
    folder: &Path,
    reshapings: &[Reshaping],
) -> Result<(), Unusable> {
    let request = &proto::RestoreRequest {
        generation: servers.generation().0,
        folder: text(folder),
        reshapings_json: to_json(&reshapings),
    };
    loop {
        match ask(servers, DEADLINE, |_, mut client| async move {
            client.restore(request.clone()).await
        })
        .await
        {
            Ok(answers) if answers.iter().all(|answer| answer.done) => return Ok(()),
            Ok(_) => {}
            Err(error) if error.code() == Some(Code::DataLoss) => {
                return Err(Unusable::Damaged(error.message().unwrap_or_default().to_owned()));
            }
            Err(error) => return Err(Unusable::Refused(error.into())),
        }
    }
}

/// Lets steps below `limit` be pushed.
pub(crate) async fn advance(servers: &Servers, limit: u64, rate_scale: f64) -> Result<()> {
    let request = proto::AdvanceRequest { generation: servers.generation().0, limit, rate_scale };
    ask(servers, DEADLINE, |_, mut client| async move { client.advance(request).await }).await?;
    Ok(())
}

/// Returns when all servers have reached `await_version`, or after a moment.
pub(crate) async fn observe(servers: &Servers, await_version: u64) -> Result<Reading> {
    let request = proto::ObserveRequest { generation: servers.generation().0, await_version };
    let answers =
        ask(servers, DEADLINE, |_, mut client| async move { client.observe(request).await })
            .await?;
    let mut reading = Reading::of(
        answers.iter().map(|answer| parse(&answer.applied_json)).collect::<Result<_>>()?,
    );
    let is_held = |lane: &u32| answers.iter().all(|answer| answer.held_lanes.contains(lane));
    reading.held_lanes = answers[0].held_lanes.iter().copied().filter(is_held).collect();
    let total = |table: usize| answers.iter().filter_map(|answer| answer.rows.get(table)).sum();
    reading.rows = (0..answers[0].rows.len()).map(total).collect();
    for own in answers.iter().filter_map(|answer| answer.staleness) {
        reading.staleness.pushes += own.pushes;
        reading.staleness.steps = reading.staleness.steps.saturating_add(own.steps);
    }
    Ok(reading)
}

/// Pauses the servers, and has each apply what any has. Returns that, or `None` if one still lacks
/// an asynchronous push after `patience`: its worker may have died. They stay paused either way.
pub(crate) async fn cut(
    servers: &Servers,
    serial: u64,
    patience: Duration,
) -> Result<Option<Applied>> {
    let read = |answers: Vec<proto::PauseResponse>| {
        answers
            .iter()
            .map(|answer| parse(&answer.applied_json))
            .collect::<Result<_>>()
            .map(Reading::of)
    };
    let generation = servers.generation().0;
    let pause = proto::PauseRequest { generation, serial };
    let mut reading = read(
        ask(servers, DEADLINE, |_, mut client| async move { client.pause(pause).await }).await?,
    )?;
    let (align, start) = (
        &proto::AlignRequest { generation, serial, steps_json: to_json(&reading.anywhere) },
        Instant::now(),
    );
    while !reading.is_aligned() {
        if start.elapsed() > patience {
            return Ok(None);
        }
        reading = read(
            ask(
                servers,
                DEADLINE,
                |_, mut client| async move { client.align(align.clone()).await },
            )
            .await?,
        )?;
    }
    Ok(Some(reading.least))
}

/// Ends pause `serial`, unless they must `stay_paused`. With a `folder`, they write the model there.
pub(crate) async fn save(
    servers: &Servers,
    serial: u64,
    folder: Option<&Path>,
    stay_paused: bool,
) -> Result<()> {
    let folder = folder.map(text).unwrap_or_default();
    let request =
        &proto::SaveRequest { generation: servers.generation().0, serial, folder, stay_paused };
    ask(servers, DEADLINE, |_, mut client| async move { client.save(request.clone()).await })
        .await?;
    Ok(())
}

/// The files in `folder`, once all are on disk.
pub(crate) async fn saved(
    servers: &Servers,
    folder: &Path,
    wait: bool,
) -> Result<Option<Vec<ShardFile>>> {
    let request =
        &proto::SavedRequest { generation: servers.generation().0, folder: text(folder), wait };
    let answers =
        ask(servers, DEADLINE, |_, mut client| async move { client.saved(request.clone()).await })
            .await;
    let answers = answers.map_err(|error| {
        match error.message().filter(|_| error.code() == Some(Code::Internal)) {
            Some(cause) => Error::failed(cause).within("a checkpoint failed"),
            None => error.into(),
        }
    })?;
    let is_whole = answers.iter().all(|answer| !answer.file_json.is_empty());
    is_whole.then(|| answers.iter().map(|answer| parse(&answer.file_json)).collect()).transpose()
}
