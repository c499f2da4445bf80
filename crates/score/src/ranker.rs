//! Ranks the whole catalogue for users. Evaluation, `gradhive recommend` and `gradhive serve` all do it
//! here, so a metric is that of the lists that users get.

use std::collections::HashMap;
use std::sync::Arc;

use gradhive_core::{Error, Result, quoted};
use gradhive_data::RankingFiles;
use gradhive_model::engine::NamedOutput;
use gradhive_model::floats::all_finite;
use gradhive_model::item_counts::ItemCounts;
use gradhive_model::metrics::{Metric, MetricState};
use gradhive_model::ranking::{self, ItemVectors, LEFT_OUT};
use gradhive_model::values::Columns;
use gradhive_model::{Batch, Ids, Retrieval, Schema};
use gradhive_storage::assets::{Catalogue, Histories, Values};

/// The model makes the vectors of so many items at a time.
const BATCH_ITEMS: usize = 2048;

/// A catalogue, and what each user has seen of it.
#[derive(Debug)]
pub struct Ranker {
    schema: Arc<Schema>,
    roles: Retrieval,
    catalogue: Catalogue,
    /// Of each item in the catalogue.
    places: HashMap<u64, u32>,
    /// Of each item, its share of the training events.
    popularity: Vec<f32>,
    histories: Histories,
}

/// What is known of a user beside their vector.
#[derive(Clone, Debug, Default)]
pub struct Query {
    /// The items that they have had.
    seen: Vec<u64>,
    /// Whether the model knows nothing of them, so that they get the most popular items.
    pub is_new: bool,
}

/// Items by their places in the catalogue, the best first, each with its score.
pub type Recommended = Vec<(usize, f32)>;

impl Ranker {
    /// For a model with this `schema`.
    pub fn open(schema: Arc<Schema>, files: &RankingFiles) -> Result<Self> {
        let roles = schema
            .retrieval
            .clone()
            .ok_or_else(|| Error::input("the model has a catalogue, but no `retrieval`"))?;
        let catalogue = Catalogue::read(&files.catalogue, &schema)?;
        let places = catalogue.items.ids().iter().copied().zip(0..).collect();
        let popularity =
            catalogue.items.ids().iter().map(|&id| catalogue.counts.share(id) as f32).collect();
        Ok(Self {
            histories: Histories::open(&files.histories)?,
            schema,
            roles,
            catalogue,
            places,
            popularity,
        })
    }

    /// The roles of the model's features.
    pub fn roles(&self) -> &Retrieval {
        &self.roles
    }

    /// The catalogue's items.
    pub fn items(&self) -> &Values {
        &self.catalogue.items
    }

    /// Those of the training data.
    pub fn counts(&self) -> &ItemCounts {
        &self.catalogue.counts
    }

    /// Has `run` give the model's outputs for records that have only an item, and takes their vectors.
    pub fn item_vectors<E: From<Error>>(
        &self,
        mut run: impl FnMut(Columns) -> Result<Vec<NamedOutput>, E>,
    ) -> Result<ItemVectors, E> {
        let (side, mut all) = (self.schema.side(true), None::<ItemVectors>);
        for places in Vec::from_iter(0..self.items().ids().len() as u32).chunks(BATCH_ITEMS) {
            let outputs =
                run(self.catalogue.features.select(&side, places).recast(&side, &self.schema))?;
            let found = vectors(&outputs, Retrieval::ITEM_VECTORS, all.as_ref())?;
            let all = all.get_or_insert_with(|| ItemVectors::new(found.width()));
            found.values.chunks(found.width()).for_each(|vector| all.push(vector));
        }
        Ok(all.expect("a catalogue has an item"))
    }

    /// What is known of the user of each of the `records`, which get their histories unless they bring one.
    /// A user who has events in `later` has all of them there.
    pub fn queries(&self, records: &mut Columns, later: Option<&Histories>) -> Vec<Query> {
        let mut known = Vec::new();
        for record in 0..records.records() {
            let Some(user) = self.user_of(records, record) else {
                known.push(&[][..]);
                continue;
            };
            let given = later.map(|all| all.of(user).items).filter(|items| !items.is_empty());
            known.push(given.unwrap_or_else(|| self.histories.of(user).items));
        }
        let mut queries = Vec::from_iter(known.iter().enumerate().map(|(record, items)| Query {
            seen: items.iter().copied().chain(self.listed_items(records, record)).collect(),
            is_new: false,
        }));
        if let Some((most, place)) =
            self.schema.max_history().zip(self.schema.sparse_place(Retrieval::HISTORY))
        {
            let mut filled = Ids::default();
            for (record, known) in known.into_iter().enumerate() {
                let all = Some(records.sparse[place].of(record))
                    .filter(|own| !own.is_empty())
                    .unwrap_or(known);
                filled.push_list(all[all.len().saturating_sub(most)..].iter().map(|&id| (id, 1.0)));
            }
            records.sparse[place] = filled;
        }
        queries
            .iter_mut()
            .enumerate()
            .for_each(|(record, own)| own.is_new = self.is_new(records, record));
        queries
    }

    /// The `count` best items for each of the `queries`, whose records gave these `outputs`.
    pub fn recommend(
        &self,
        (items, outputs): (&ItemVectors, &[NamedOutput]),
        queries: &[Query],
        (count, includes_seen): (usize, bool),
    ) -> Result<Vec<Recommended>> {
        let mut all = Vec::new();
        self.score((items, outputs), (queries, includes_seen), |_, scores| {
            all.push(ranking::top(scores, count))
        })?;
        Ok(all)
    }

    /// Adds the rank of each positive record's item to `state`. The `batch` begins at the record with the
    /// number `first` of the validation data, and gave these `outputs`.
    pub fn add_ranks(
        &self,
        (items, outputs): (&ItemVectors, &[NamedOutput]),
        (batch, first): (&Batch, u64),
        metrics: &[Metric],
        state: &mut MetricState,
    ) -> Result<()> {
        let (records, targets) =
            (batch.columns(), batch.ids(&self.roles.item).map_err(Error::failed)?.values());
        let query = |record: usize| {
            let mut seen = Vec::from_iter(self.listed_items(records, record));
            if self.roles.has_histories() {
                seen.extend(self.histories.before_held_out(first as usize + record));
            } else if let Some(user) = self.user_of(records, record) {
                let trained = self.histories.of(user).iter().filter(|own| !own.is_held_out);
                seen.extend(trained.map(|event| event.item));
            }
            Query { seen, is_new: self.is_new(records, record) }
        };
        let queries = Vec::from_iter((0..targets.len()).map(query));
        self.score((items, outputs), (&queries, self.roles.includes_seen), |record, scores| {
            let place = self.places.get(&targets[record]);
            let rank = place.and_then(|&place| ranking::rank_of(scores, place as usize));
            state.add_rank(metrics, rank, batch.positive_weight(record).into());
        })
    }

    fn score(
        &self,
        (items, outputs): (&ItemVectors, &[NamedOutput]),
        (queries, includes_seen): (&[Query], bool),
        mut take: impl FnMut(usize, &[f32]),
    ) -> Result<()> {
        items.score(
            &vectors(outputs, Retrieval::USER_VECTORS, Some(items))?.values,
            |record, scores| {
                let Query { seen, is_new } = &queries[record];
                if *is_new {
                    scores.copy_from_slice(self.popularity.as_slice());
                }
                let places =
                    seen.iter().filter(|_| !includes_seen).filter_map(|id| self.places.get(id));
                places.for_each(|&place| scores[place as usize] = LEFT_OUT);
                take(record, scores);
            },
        );
        Ok(())
    }

    fn user_of(&self, records: &Columns, record: usize) -> Option<u64> {
        let place = self.schema.sparse_place(self.roles.user.as_ref()?)?;
        records.sparse[place].of(record).first().copied()
    }

    /// Those in a record's lists of items, such as its history.
    fn listed_items<'a>(
        &'a self,
        records: &'a Columns,
        record: usize,
    ) -> impl Iterator<Item = u64> + 'a {
        let features = &self.schema.sparse;
        let item = features.iter().find(|feature| feature.name == self.roles.item);
        let lists = features.iter().zip(&records.sparse).filter(move |(feature, _)| {
            feature.multi_valued
                && item.is_some_and(|item| item.namespace == feature.namespace)
                && !self.roles.item_features.contains(&feature.name)
        });
        lists.flat_map(move |(_, ids)| ids.of(record)).copied()
    }

    /// Whether the model has learnt nothing of a record's user, or of any item in its lists.
    fn is_new(&self, records: &Columns, record: usize) -> bool {
        let Some(user) = self.user_of(records, record) else { return false };
        let has_own_row = !self.roles.has_histories()
            && self.histories.of(user).iter().any(|own| !own.is_held_out);
        !has_own_row && self.listed_items(records, record).all(|id| self.counts().count(id) == 0)
    }
}

/// The output called `name`, if it has a finite vector for each record, as wide as those of any `items`.
pub(crate) fn vectors<'a>(
    outputs: &'a [NamedOutput],
    name: &str,
    items: Option<&ItemVectors>,
) -> Result<&'a NamedOutput> {
    let found =
        outputs.iter().find(|own| own.name == name && own.shape.len() == 1 && own.width() > 0);
    let Some(found) = found.filter(|own| items.is_none_or(|items| items.width() == own.width()))
    else {
        return Err(Error::input(format!(
            "to rank the catalogue, the model needs the outputs `user` and `item`, each with a vector of one length \
             for each record, and its {} is no such output; have `forward` return both",
            quoted(name)
        )));
    };
    if !all_finite(&found.values) {
        return Err(Error::failed(format!(
            "a vector in the output {} is NaN or infinite; lower --learning-rate",
            quoted(name)
        )));
    }
    Ok(found)
}
