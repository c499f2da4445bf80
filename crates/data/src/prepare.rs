//! Gets all of a job's data ready: it fits or takes the schema, indexes the files, and makes the model's assets.

use gradhive_core::settings::Settings;
use gradhive_core::{Error, Result};
use gradhive_model::Schema;
use gradhive_model::warm_start::inherit_schema;
use gradhive_storage::Saved;
use gradhive_storage::assets::{self, Asset, Catalogue, KeptValues};
use gradhive_storage::store::FolderChange;

use crate::events::{self, Preparing, RankingFiles, Trained};
use crate::kept_values::Collection;
use crate::{
    Dataset, JobData, Split, fit_after, giveaways, index, index_again, index_held_out, pretrained,
};

impl Preparing<'_> {
    /// The data of a job that trains. A `resumed` one has its own schema, and any may start from a `warm` model.
    /// Also gives the ways in which a new schema doesn't match that model's.
    pub fn for_training(
        &mut self,
        resumed: Option<Schema>,
        warm: Option<&Saved>,
    ) -> Result<(JobData, Vec<String>)> {
        let (settings, is_resumed) = (self.settings, resumed.is_some());
        let saved = warm.map(|own| &own.model().inputs).filter(|_| !is_resumed);
        let lacks_rows =
            settings.tables.values().any(|own| own.frozen == Some(true) && own.init_from.is_none());
        if lacks_rows && settings.checkpoint_dir_for_init.is_none() {
            return Err(Error::input(
                "a frozen table would stay empty; give it `init_from`, or the job --checkpoint-dir-for-init",
            ));
        }
        let (mut schema, rows) = match resumed {
            Some(own) if settings.has_histories() => (own, None),
            None if settings.has_histories() => {
                let mut own = events::schema(settings)?;
                own.date_order = saved.and_then(|saved| saved.date_order);
                (own, None)
            }
            Some(own) => {
                let rows =
                    index_again(&settings.training_data.0, &own, (settings, self.bad), self.notes)?;
                (own, Some(rows))
            }
            None => fit_after(saved, (settings, self.bad), self.notes)
                .map(|(own, rows)| (own, Some(rows)))?,
        };
        let mismatches = saved.map_or_else(Vec::new, |saved| inherit_schema(&mut schema, saved));

        let keeps_values = schema.sparse.iter().any(|feature| feature.keeps_values);
        if keeps_values || schema.retrieval.is_some() {
            self.folder.change_folder(FolderChange::Make)?;
        }
        let mut trained = match &rows {
            None => Some(self.train_on_log(&mut schema, warm)?),
            Some(rows) if schema.retrieval.is_some() => {
                Some(self.train_on_rows(rows, &schema, warm)?)
            }
            Some(_) => None,
        };
        let mut made = Vec::from_iter(trained.iter().flat_map(|Trained { files, .. }| {
            [
                (assets::CATALOGUE, files.catalogue.clone()),
                (assets::HISTORIES, files.histories.clone()),
            ]
        }));
        if keeps_values {
            made.push((
                assets::VALUES,
                self.keep_values(&schema, (rows.as_ref(), trained.as_ref()), warm)?,
            ));
        }
        schema.assets =
            made.into_iter().map(|(name, asset)| (name.to_owned(), asset.stamp)).collect();

        let (training, mut validation) = match rows {
            None => {
                trained.as_mut().and_then(|own| own.records.take()).expect("a log gives records")
            }
            Some(mut rows) => {
                let ranks = schema.retrieval.as_ref().is_some_and(|roles| roles.ranks);
                rows.targets = trained.as_ref().filter(|_| ranks).map(|own| own.positives);
                if rows.targets == Some(0) {
                    return Err(Error::input(
                        "no training record is positive, so there is no item to learn; check --label",
                    ));
                }
                let held_out = index_held_out(&rows, &schema, (settings, self.bad))?;
                (rows, held_out)
            }
        };
        let (mut files, catalogue) = trained.map(|own| (own.files, own.catalogue)).unzip();
        if !settings.validation_data.0.is_empty() {
            validation = Some(
                self.validation((&schema, is_resumed), files.as_mut().zip(catalogue.as_ref()))?,
            );
        }
        let validation = validation.map(|own| Split::validation(own, &training.sized(settings)));
        let training = Split::training(training, settings);
        if !is_resumed {
            giveaways::check(&training, &schema, settings, self.notes)?;
        }
        let training = Some(training);
        Ok((
            JobData { training, validation, ranking: files, ..JobData::new(schema, false) },
            mismatches,
        ))
    }

    /// The data of a job that evaluates a `saved` model, or that `predicts` with it.
    pub fn for_scoring(&mut self, saved: &Saved, predicts: bool) -> Result<JobData> {
        let (settings, model) = (self.settings, saved.model());
        let mut schema = model.inputs.clone();
        schema.group = settings.group.clone().or(schema.group);
        let mut files = RankingFiles::of(saved).filter(|_| !predicts);
        refuse_unused_flags(settings, (&schema, files.is_some()))?;
        let dataset = match &mut files {
            _ if predicts => index(
                &settings.validation_data.0,
                (&schema, true),
                (settings, self.bad),
                self.notes,
            )?,
            None => self.validation((&schema, false), None)?,
            Some(files) => {
                self.folder.change_folder(FolderChange::Make)?;
                self.replace_catalogue(&schema, files)?;
                let catalogue = Catalogue::read(&files.catalogue, &schema)?;
                self.validation((&schema, false), Some((files, &catalogue)))?
            }
        };
        let validation = Some(Split::validation(dataset, settings));
        Ok(JobData {
            validation,
            ranking: files,
            ..JobData::new(schema, model.spec.standard_units)
        })
    }

    /// Indexes `--validation-data`. With histories, the ranking files then have those of its users.
    fn validation(
        &mut self,
        (schema, is_resumed): (&Schema, bool),
        ranking: Option<(&mut RankingFiles, &Catalogue)>,
    ) -> Result<Dataset> {
        let (settings, paths) = (self.settings, &self.settings.validation_data.0);
        let ranking = match ranking {
            Some((files, catalogue)) if schema.max_history().is_some() => {
                let dataset;
                (dataset, files.histories) =
                    self.validate_on_log(schema, (catalogue, &files.histories))?;
                return Ok(dataset);
            }
            other => other,
        };
        let dataset = match is_resumed {
            true => index_again(paths, schema, (settings, self.bad), self.notes)?,
            false => index(paths, (schema, false), (settings, self.bad), self.notes)?,
        };
        let ranks = schema.retrieval.as_ref().is_some_and(|roles| roles.ranks)
            || settings.ranks_catalogue();
        if let Some((_, catalogue)) = ranking.filter(|_| ranks) {
            self.check_items(&dataset, schema, catalogue)?;
        }
        Ok(dataset)
    }

    fn keep_values(
        &self,
        schema: &Schema,
        (rows, trained): (Option<&Dataset>, Option<&Trained>),
        warm: Option<&Saved>,
    ) -> Result<Asset> {
        let mut all = Collection::default();
        let kept = || {
            schema
                .sparse
                .iter()
                .filter(|feature| feature.keeps_values)
                .map(|feature| &feature.namespace)
        };
        // The rows of a warm start's source stay in the tables, so their values do too.
        let earlier = warm
            .and_then(|own| own.asset(assets::VALUES))
            .map(|own| KeptValues::read(&own))
            .transpose()?;
        for (namespace, values) in earlier.iter().flat_map(|own| &own.0) {
            if kept().any(|own| own == namespace) {
                all.add(namespace, values);
            }
        }
        match (rows, trained) {
            (Some(rows), _) => all.read(rows, schema)?,
            (None, trained) => {
                kept().zip(trained).for_each(|(namespace, own)| all.add(namespace, &own.items))
            }
        }
        for path in self.settings.tables.values().filter_map(|table| table.init_from.as_ref()) {
            for feature in schema.sparse.iter().filter(|feature| feature.keeps_values) {
                let pieces = pretrained::values(path, feature, (schema, self.settings));
                pieces.iter().for_each(|values| all.add(&feature.namespace, values));
            }
        }
        all.finish().write(&self.folder.join(assets::VALUES))
    }
}

/// Refuses the flags of `gradhive evaluate` that a model with this `schema` has no use for.
fn refuse_unused_flags(settings: &Settings, (schema, recommends): (&Schema, bool)) -> Result<()> {
    let has_histories = schema.max_history().is_some();
    for (is_unused, flag, model) in [
        (!settings.candidates.0.is_empty() && !recommends, "--candidates", "recommends items"),
        (
            settings.hold_out_last.is_some() && !has_histories,
            "--hold-out-last",
            "was trained on histories",
        ),
        (settings.group.is_some() && has_histories, "--group", "predicts a label"),
    ] {
        if is_unused {
            return Err(Error::input(format!("{flag} is for a model that {model}; drop it")));
        }
    }
    Ok(())
}
