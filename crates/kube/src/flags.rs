//! The flags that are lists of `key=value`: resources and volumes.

use std::collections::BTreeMap;
use std::path::Path;

use gradhive_core::{Error, Result, quoted, unknown_name};
use k8s_openapi::api::core::v1::{
    HostPathVolumeSource, PersistentVolumeClaimVolumeSource, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

const RESOURCES: [(&str, &str); 5] = [
    ("cpu", "cpu"),
    ("memory", "memory"),
    ("gpu", "nvidia.com/gpu"),
    ("disk", "ephemeral-storage"),
    ("ephemeral-storage", "ephemeral-storage"),
];
const UNITS: [&str; 14] =
    ["", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const VOLUME_KEYS: [&str; 5] = ["claim_name", "host_path", "mount_path", "sub_path", "read_only"];

fn pairs(text: &str) -> Result<BTreeMap<&str, &str>> {
    let mut all = BTreeMap::new();
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let pair = item.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
        let (key, value) = pair
            .filter(|(_, value)| !value.is_empty())
            .ok_or_else(|| Error::input(format!("{} is not key=value", quoted(item))))?;
        if all.insert(key, value).is_some() {
            return Err(Error::input(format!("{} is given twice", quoted(key))));
        }
    }
    Ok(all)
}

/// Reads `cpu=1,memory=2Gi,gpu=1`.
pub(crate) fn resources(text: &str) -> Result<BTreeMap<String, Quantity>> {
    let resource = |(key, value): (&str, &str)| {
        let name = match RESOURCES.iter().find(|(short, _)| *short == key) {
            Some((_, name)) => name,
            None if key.contains('/') || key.starts_with("hugepages-") => key,
            None => return Err(unknown_name("resource", key, RESOURCES.map(|(short, _)| short))),
        };
        let (number, unit) = value
            .split_at(value.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(value.len()));
        // Kubernetes would take `memory=512m` for half a byte.
        let is_sound = number.parse::<f64>().is_ok()
            && UNITS.contains(&unit)
            && (unit != "m" || name == "cpu");
        if !is_sound {
            let why = "is no amount; write it like cpu=500m, memory=512Mi or gpu=1";
            return Err(Error::input(format!("{} {why}", quoted(&format!("{key}={value}")))));
        }
        Ok((name.to_owned(), Quantity(value.to_owned())))
    };
    pairs(text)?.into_iter().map(resource).collect()
}

/// Reads `claim_name=data,mount_path=/data;host_path=/mnt,mount_path=/jobs`.
pub(crate) fn volumes(text: &str) -> Result<(Vec<Volume>, Vec<VolumeMount>)> {
    let (mut volumes, mut mounts) = (Vec::<Volume>::new(), Vec::new());
    for one in text.split(';').filter(|one| !one.trim().is_empty()) {
        let keys = pairs(one)?;
        if let Some(key) = keys.keys().find(|key| !VOLUME_KEYS.contains(key)) {
            return Err(unknown_name("key", key, VOLUME_KEYS));
        }
        let [claim, host, mount, sub_path, read_only] =
            VOLUME_KEYS.map(|key| keys.get(key).map(|value| value.to_string()));
        let is_absolute = |path: &String| Path::new(path).is_absolute();
        let is_sound = claim.is_some() != host.is_some() && host.iter().all(is_absolute);
        let mount_path = mount.filter(|path| is_sound && is_absolute(path)).ok_or_else(|| {
            Error::input(format!(
                "{} needs claim_name=NAME or host_path=/DIR, and mount_path=/DIR",
                quoted(one)
            ))
        })?;
        let read_only = read_only
            .map(|text| text.parse().map_err(|_| Error::input("read_only is true or false")))
            .transpose()?;
        let source = Volume {
            persistent_volume_claim: claim.map(|claim_name| PersistentVolumeClaimVolumeSource {
                claim_name,
                read_only: None,
            }),
            // Otherwise a node that lacks it would make an empty one.
            host_path: host
                .map(|path| HostPathVolumeSource { path, type_: Some("Directory".into()) }),
            ..Default::default()
        };
        // A pod that lists one claim twice never starts.
        let known = volumes
            .iter()
            .position(|other| Volume { name: String::new(), ..other.clone() } == source);
        let name = format!("gradhive-volume-{}", known.unwrap_or(volumes.len()));
        volumes.extend(known.is_none().then(|| Volume { name: name.clone(), ..source }));
        mounts.push(VolumeMount { name, mount_path, sub_path, read_only, ..Default::default() });
    }
    Ok((volumes, mounts))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resources_get_kubernetes_names_and_mistakes_are_named() {
        let found = resources("cpu=500m, gpu=1,disk=2Gi,amd.com/gpu=2").unwrap();
        assert_eq!(
            Vec::from_iter(found.keys()),
            ["amd.com/gpu", "cpu", "ephemeral-storage", "nvidia.com/gpu"]
        );
        for (text, expected) in [
            ("memory=4GB", "`memory=4GB` is no amount"),
            ("memory=512m", "is no amount"),
            ("cpu=-1", "is no amount"),
            ("memroy=1Gi", "did you mean `memory`"),
            ("cpu", "is not key=value"),
            ("cpu=1,cpu=2", "given twice"),
        ] {
            assert!(resources(text).unwrap_err().message.contains(expected), "{text}");
        }
    }

    #[test]
    fn a_claim_that_is_mounted_twice_is_one_volume() {
        let (all, mounts) = volumes("claim_name=a,mount_path=/x;host_path=/h,mount_path=/y;claim_name=a,mount_path=/z,sub_path=z").unwrap();
        assert_eq!((all.len(), mounts.len(), &mounts[2].name), (2, 3, &mounts[0].name));
        for wrong in
            ["claim_name=a", "mount_path=/x", "host_path=h,mount_path=/x", "claim=a,mount_path=/x"]
        {
            assert!(volumes(wrong).is_err(), "{wrong}");
        }
    }
}
