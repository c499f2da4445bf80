//! The places of gradhive's own roles in a scheduler's slots.
//!
//! Any of those roles may outlive the others, so no slot hosts a rendezvous, and none waits for the
//! rest to arrive. Each place is a claim in the job folder, which a slot holds for as long as it lives.

use std::path::Path;

use gradhive_core::{Error, Result};
use gradhive_rpc::proto::{Application, Terms};
use gradhive_storage::{JobFolder, LeaderLease};
use serde::{Deserialize, Serialize};

use crate::discovery::claim;
use crate::lineup::{describe, wish};
use crate::record::meeting_folder;
use crate::request::Request;
use crate::terms::{check_request, difference, parse_roles, places};

/// What the holder of a place writes in its journal.
#[derive(Serialize, Deserialize)]
struct Holder {
    generation: gradhive_core::Generation,
    name: String,
    num_workers: u32,
    roles: String,
    procs_per_host: u32,
}

/// The places of one job.
#[derive(Debug)]
pub struct RoleClaims {
    folder: JobFolder,
    terms: Terms,
    applicant: Application,
}

impl RoleClaims {
    /// Those in `job_dir`, as `request` counts them.
    pub fn new(job_dir: &Path, request: &Request) -> Result<Self> {
        check_request(&request.terms, request.role.as_deref(), request.rank)?;
        let folder = meeting_folder(job_dir);
        folder.create()?;
        let (role, rank, machine) = (request.role.clone(), request.rank, crate::offer::machine());
        let applicant =
            Application { role, rank, machine, pid: std::process::id(), ..Default::default() };
        Ok(Self { folder, terms: request.terms.clone(), applicant })
    }

    fn folder_of(&self, (role, rank): (&str, u32)) -> JobFolder {
        JobFolder::new(&self.folder.path().join(format!("{role}-{rank}")))
    }

    /// The living holder of the first of `places` that has one.
    fn holder<'a>(
        &self,
        places: impl IntoIterator<Item = (&'a str, u32)>,
    ) -> Result<Option<Holder>> {
        for generations in places.into_iter().map(|place| self.folder_of(place).generations()) {
            if let Some(holder) = generations.journal::<Holder>()?
                && generations.held()? == Some(holder.generation)
            {
                return Ok(Some(holder));
            }
        }
        Ok(None)
    }

    /// Whether a living slot has `place`.
    pub fn is_taken(&self, place: (&str, u32)) -> Result<bool> {
        self.folder_of(place).is_running()
    }

    /// Takes the first vacant place that the request allows, or else gives the error for a slot that finds none.
    pub fn take(&self) -> Result<Result<(String, u32, LeaderLease), Error>> {
        let (wanted, who) = (wish(&self.terms, &self.applicant), describe(&self.applicant));
        let is_wanted = |&(role, rank): &(&str, u32)| {
            wanted.0.is_none_or(|own| own == role) && wanted.1.is_none_or(|own| own == rank)
        };
        if let Some(why) =
            self.holder(places(&self.terms))?.and_then(|holder| self.disagreement(&holder))
        {
            return Ok(Err(Error::input(format!("{who} {why}; give every slot the same"))));
        }
        for place in places(&self.terms).filter(is_wanted) {
            let Some(lease) = claim(&self.folder_of(place))? else { continue };
            let roles = Vec::from_iter(
                self.terms.roles.iter().map(|role| format!("{}={}", role.role, role.count)),
            )
            .join(",");
            let Terms { num_workers, procs_per_host, .. } = self.terms;
            lease.write_journal(&Holder {
                generation: lease.generation(),
                name: who,
                num_workers,
                roles,
                procs_per_host,
            })?;
            return Ok(Ok((place.0.to_owned(), place.1, lease)));
        }
        let holder =
            self.holder(places(&self.terms).find(is_wanted))?.filter(|_| wanted.1.is_some());
        Ok(Err(Error::input(match holder {
            Some(holder) => format!(
                "{who} arrived twice: {} has its place; give each slot its own --rank",
                holder.name
            ),
            None => format!("{who} is one slot too many; check --num-workers and --roles"),
        })))
    }

    fn disagreement(&self, holder: &Holder) -> Option<String> {
        let Holder { num_workers, procs_per_host, .. } = *holder;
        let theirs = Terms {
            num_workers,
            procs_per_host,
            roles: parse_roles(&holder.roles).ok()?,
            ..self.terms.clone()
        };
        let (ours, theirs) = difference(&self.terms, &theirs)?;
        Some(format!("has {ours}, but {} has {theirs}", gradhive_core::printable(&holder.name)))
    }
}
