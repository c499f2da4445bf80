//! A user's pod template.

use std::path::Path;

use gradhive_core::{Error, Result, printable, quoted};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::Value;

use crate::names::CONTAINER;

/// Reads a Pod's manifest, or just its `metadata` and `spec`. The container with no image, or with a
/// role's name, is the role's.
pub(crate) fn read(path: &Path) -> Result<PodTemplateSpec> {
    let text = std::fs::read_to_string(path)
        .map_err(|e| Error::input(format!("can't read {}: {e}", path.display())))?;
    parse(&text).map_err(|why| Error::input(format!("{}: {why}", path.display())))
}

fn parse(text: &str) -> Result<PodTemplateSpec, String> {
    // Only the first line: the rest quotes the file, which may hold a secret.
    let brief = |error: &dyn std::fmt::Display| {
        printable(error.to_string().lines().next().unwrap_or_default())
    };
    let mut given: Value = serde_saphyr::from_str(text)
        .map_err(|e| format!("this is not YAML: {}", brief(&e).trim_start_matches("error: ")))?;
    let fields = given.as_object_mut().ok_or("a template is a Pod's `metadata` and `spec`")?;
    fields.remove("apiVersion");
    if let Some(kind) = fields.remove("kind").filter(|kind| kind != "Pod") {
        return Err(format!("its kind is {kind}, but a template is a Pod"));
    }
    quote_amounts(&mut given);
    let mut template: PodTemplateSpec = serde_path_to_error::deserialize(&given)
        .map_err(|e| format!("{} is wrong: {}", quoted(&e.path().to_string()), brief(e.inner())))?;
    // The library passes over fields that it doesn't know.
    if let Some(field) = first_lost(&given, &serde_json::to_value(&template).unwrap_or_default()) {
        return Err(format!(
            "a Pod has no field {}; check its spelling and indentation",
            quoted(&field[1..])
        ));
    }
    let containers = template.spec.iter_mut().flat_map(|spec| &mut spec.containers);
    let mut own = containers.filter(|container| {
        container.image.is_none()
            || [CONTAINER, "master", "ps", "worker"].contains(&&*container.name)
    });
    match (own.next(), own.next()) {
        (_, Some(_)) => {
            return Err("two containers seem to be the role's own; give any other an image, and a name that is no role's".into());
        }
        (Some(container), _) if container.command.is_some() || container.args.is_some() => {
            return Err("gradhive sets its container's `command` and `args`; remove them".into());
        }
        (Some(container), _) => container.name = CONTAINER.into(),
        (None, _) => {}
    }
    // As ordinary containers they would keep the pod running after its role has ended.
    if let Some(spec) = &mut template.spec {
        for mut sidecar in spec.containers.extract_if(.., |container| container.name != CONTAINER) {
            sidecar.restart_policy = Some("Always".into());
            spec.init_containers.get_or_insert_default().push(sidecar);
        }
    }
    Ok(template)
}

/// Kubernetes takes `cpu: 2` for `cpu: "2"`, and the library doesn't.
fn quote_amounts(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(quote_amounts),
        Value::Object(fields) => {
            for (key, inner) in fields {
                match inner.as_object_mut().filter(|_| key == "requests" || key == "limits") {
                    Some(amounts) => amounts
                        .values_mut()
                        .filter(|amount| amount.is_number())
                        .for_each(|amount| *amount = amount.to_string().into()),
                    None => quote_amounts(inner),
                }
            }
        }
        _ => {}
    }
}

/// The path of a field that `given` has and `kept` lacks.
fn first_lost(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => {
            fields.iter().filter(|(_, inner)| !inner.is_null()).find_map(|(key, inner)| {
                let rest =
                    kept.get(key).map_or(Some(String::new()), |kept| first_lost(inner, kept))?;
                Some(format!(".{key}{rest}"))
            })
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(at, item)| Some(format!("[{at}]{}", first_lost(item, &kept[at])?))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named_by_its_place() {
        for (text, expected) in [
            ("spec:\n  toleration: []", "no field `spec.toleration`"),
            ("spec:\n  containers:\n  - envs: []", "no field `spec.containers[0].envs`"),
            ("nodeSelector: {a: b}", "no field `nodeSelector`"),
            ("spec:\n  nodeSelector: {spot: [1]}", "`spec.nodeSelector.spot` is wrong"),
            ("spec:\n  a: b\n c: d", "line 3"),
            ("kind: Deployment", "a template is a Pod"),
            ("", "a template is a Pod's"),
            ("spec: {containers: [{command: [sh]}]}", "remove them"),
        ] {
            let why = parse(text).unwrap_err();
            assert!(why.contains(expected), "{text}: {why}");
        }
    }
}
