//! `gradhive recommend`: the best items for each user in some files, and the vectors that they go by.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use gradhive_core::{Error, MinibatchId, Result};
use gradhive_data::{BadRecords, ListFile, Notes, Pinned, Preparing, RankingFiles, Target, Users};
use gradhive_model::engine::{NamedOutput, Wanted};
use gradhive_model::ranking::ItemVectors;
use gradhive_model::values::Columns;
use gradhive_model::{Retrieval, Schema};
use gradhive_storage::Saved;

use crate::ranker::{Query, Ranker, Recommended, vectors};
use crate::{Program, Scorer, ScorerError, Watcher, Weights};

/// A scorer gets so many users at a time, or fewer if their lists would have more items than the second number.
const BATCH_USERS: usize = 512;
const BATCH_RECOMMENDATIONS: usize = 1 << 20;

/// What to write. The users are the validation data of the program's settings.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct RecommendRequest {
    /// The items for each user.
    pub top: usize,
    pub includes_seen: bool,
    pub recommendations: Option<Target>,
    pub user_vectors: Option<Target>,
    pub item_vectors: Option<Target>,
}

/// What was written.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
#[allow(missing_docs)]
pub struct Written {
    pub model_version: u64,
    pub items: usize,
    pub users: usize,
    /// Those of the users who got the most popular items.
    pub new_users: usize,
    pub rows: usize,
}

/// The files that a `saved` model recommends by, or the reason why it has none.
pub fn ranking_files(saved: &Saved) -> Result<RankingFiles> {
    RankingFiles::of(saved).ok_or_else(|| {
        Error::input(format!(
            "{} has no catalogue to recommend from; train sasrec or two_tower on files, or your own model with --events",
            saved.folder().display()
        ))
    })
}

impl Scorer {
    /// The output called `name` for some `records`.
    pub(crate) fn output(
        &mut self,
        weights: &Weights,
        records: &Columns,
        name: &str,
    ) -> Result<Vec<NamedOutput>, ScorerError> {
        let scores =
            self.score(weights, (MinibatchId(0), records), (Wanted::OUTPUTS, &[name.to_owned()]))?;
        Ok(scores.scored.outputs)
    }

    /// The vector of each item in the catalogue of `ranker`.
    pub fn item_vectors(&mut self, weights: &Weights, ranker: &Ranker) -> Result<ItemVectors> {
        ranker.item_vectors(|records| {
            self.output(weights, &records, Retrieval::ITEM_VECTORS).map_err(Error::from)
        })
    }
}

/// Carries out `request`, with the folder `scratch` for what it makes of the data.
pub fn recommend(
    program: &Program,
    saved: &Saved,
    (request, scratch): (&RecommendRequest, &Path),
    watcher: &dyn Watcher,
) -> Result<Written> {
    let mut files = ranking_files(saved)?;
    let starting = (0..program.settings.num_workers).map(|number| program.start(number));
    let starting = starting.collect::<Result<Vec<_>>>()?;
    let (weights, schema) = (Weights::open(saved)?, Arc::new(program.model.inputs.clone()));
    let users = read(program, &mut files, (request, scratch), watcher)?;
    let ranker = Ranker::open(schema.clone(), &files)?;
    let mut scorers = starting.into_iter().map(|own| own.wait()).collect::<Result<Vec<_>>>()?;
    let items = scorers[0].item_vectors(&weights, &ranker)?;

    let (item, mut done) = ((column_of(&schema, &ranker.roles().item), ranker.items()), Vec::new());
    let mut written = Written {
        model_version: weights.model_version,
        items: item.1.ids().len(),
        ..Written::default()
    };
    if let Some(target) = &request.item_vectors {
        let mut file = ListFile::of_vectors(target, item)?;
        (0..written.items).try_for_each(|place| file.add_vector(place, items.get(place)))?;
        done.push(file);
    }
    if let Some((users, name)) = users.as_ref().zip(ranker.roles().user.as_ref()) {
        let user = (column_of(&schema, name), &users.values);
        let mut lists = request
            .recommendations
            .as_ref()
            .map(|own| ListFile::of_recommendations(own, user, item))
            .transpose()?;
        let mut vectors =
            request.user_vectors.as_ref().map(|own| ListFile::of_vectors(own, user)).transpose()?;
        let pass = Pass {
            program,
            weights: &weights,
            schema: &schema,
            ranker: &ranker,
            items: &items,
            users,
            request,
        };
        pass.run(&mut scorers, watcher, |place, (query, vector, recommended)| {
            (written.users, written.new_users) =
                (written.users + 1, written.new_users + usize::from(query.is_new));
            written.rows += recommended.len();
            lists.iter_mut().try_for_each(|file| file.add_recommendations(place, recommended))?;
            // A new user's vector has nothing to do with their items.
            let mut vectors = vectors.iter_mut().filter(|_| !query.is_new);
            vectors.try_for_each(|file| file.add_vector(place, vector.iter().copied()))
        })?;
        done.extend(lists.into_iter().chain(vectors));
    }
    done.into_iter().try_for_each(ListFile::finish).map(|()| written)
}

/// Reads the users if the request needs any, and puts any `--candidates` among the `files`.
fn read(
    program: &Program,
    files: &mut RankingFiles,
    (request, scratch): (&RecommendRequest, &Path),
    watcher: &dyn Watcher,
) -> Result<Option<Users>> {
    let (mut settings, schema) = (program.settings.clone(), &program.model.inputs);
    gradhive_data::pin_tables(&mut settings)?;
    let (mut bad, mut notes) =
        (BadRecords::new(settings.max_bad_records.count()), Notes::default());
    let (folder, pinned) = (&scratch.into(), &mut Pinned::default());
    let mut preparing =
        Preparing { settings: &settings, folder, bad: &mut bad, notes: &mut notes, pinned };
    preparing.replace_catalogue(schema, files)?;
    let users = (!settings.validation_data.0.is_empty())
        .then(|| preparing.users(schema, files))
        .transpose()?;
    for target in [&request.recommendations, &request.user_vectors, &request.item_vectors]
        .into_iter()
        .flatten()
    {
        target.keep_apart_from(pinned.digests().map(|(path, _)| path))?;
    }
    notes
        .into_lines()
        .into_iter()
        .chain(bad.describe("only the first are named"))
        .for_each(|line| watcher.tell(&line));
    Ok(users)
}

/// The column that a sparse feature is read from.
pub fn column_of<'a>(schema: &'a Schema, feature: &'a str) -> &'a str {
    schema
        .sparse_place(feature)
        .and_then(|place| schema.sparse[place].recipe.column.as_deref())
        .unwrap_or(feature)
}

struct Pass<'a> {
    program: &'a Program,
    weights: &'a Weights,
    schema: &'a Schema,
    ranker: &'a Ranker,
    items: &'a ItemVectors,
    users: &'a Users,
    request: &'a RecommendRequest,
}

/// For a batch of users: what is known of each, their vectors end to end, and each one's items.
type Found = (Vec<Query>, Vec<f32>, Vec<Recommended>);

impl Pass<'_> {
    /// Gives `take` each user in order. The batches are the same on any number of `scorers`.
    fn run(
        &self,
        scorers: &mut [Scorer],
        watcher: &dyn Watcher,
        mut take: impl FnMut(usize, (&Query, &[f32], &Recommended)) -> Result<()>,
    ) -> Result<()> {
        let (users, size) = (
            self.users.values.ids().len(),
            (BATCH_RECOMMENDATIONS / self.request.top).clamp(1, BATCH_USERS),
        );
        let batches =
            Vec::from_iter((0..users).step_by(size).map(|first| first..users.min(first + size)));
        for wave in batches.chunks(scorers.len()) {
            let found = std::thread::scope(|scope| {
                let start = |(scorer, batch): (_, &Range<usize>)| {
                    let batch = batch.clone();
                    scope.spawn(move || self.score(scorer, batch))
                };
                let threads = Vec::from_iter((0..).zip(scorers.iter_mut()).zip(wave).map(start));
                Vec::from_iter(
                    threads.into_iter().map(|thread| thread.join().expect("scoring doesn't panic")),
                )
            });
            for (batch, found) in wave.iter().zip(found) {
                let (queries, vectors, lists) = found?;
                for (number, vector) in vectors.chunks(self.items.width()).enumerate() {
                    take(batch.start + number, (&queries[number], vector, &lists[number]))?;
                }
                watcher.progress(batch.end as u64, users as u64)?;
            }
        }
        Ok(())
    }

    fn score(&self, (number, scorer): (u32, &mut Scorer), batch: Range<usize>) -> Result<Found> {
        let mut records = self.users.records(batch, self.schema);
        let queries = self.ranker.queries(&mut records, Some(&self.users.joined));
        let outputs = match scorer.output(self.weights, &records, Retrieval::USER_VECTORS) {
            Err(ScorerError::Died(_)) => {
                *scorer = self.program.start(number)?.wait()?;
                scorer.output(self.weights, &records, Retrieval::USER_VECTORS)?
            }
            outputs => outputs?,
        };
        let lists = match self.request.recommendations {
            Some(_) => self.ranker.recommend(
                (self.items, &outputs),
                &queries,
                (self.request.top, self.request.includes_seen),
            )?,
            None => vec![Vec::new(); queries.len()],
        };
        Ok((
            queries,
            vectors(&outputs, Retrieval::USER_VECTORS, Some(self.items))?.values.clone(),
            lists,
        ))
    }
}
