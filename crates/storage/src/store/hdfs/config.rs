//! The settings in Hadoop's configuration files that the client library doesn't act on.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs, io};

use crate::store::found;

const DEFAULT_PORT: u16 = 8020;

/// What `core-site.xml` and `hdfs-site.xml` say.
#[derive(Debug, Default)]
pub(super) struct Config(BTreeMap<String, String>);

/// Where Hadoop's own programs would look for those files.
pub(in crate::store) fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    variable("HADOOP_CONF_DIR").or_else(|| Some(variable("HADOOP_HOME")?.join("etc/hadoop")))
}

impl Config {
    pub(super) fn load() -> io::Result<Self> {
        let mut config = Self::default();
        let Some(folder) = folder() else { return Ok(config) };
        for path in ["core-site.xml", "hdfs-site.xml"].map(|name| folder.join(name)) {
            let mut read =
                || found(fs::read_to_string(&path))?.map_or(Ok(()), |xml| config.add(&xml));
            read().map_err(|error| {
                io::Error::other(format!("{} can't be used: {error}; mend it", path.display()))
            })?;
        }
        Ok(config)
    }

    fn add(&mut self, xml: &str) -> io::Result<()> {
        let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
        let tree =
            roxmltree::Document::parse_with_options(xml, options).map_err(io::Error::other)?;
        for property in tree.root_element().children().filter(|node| node.has_tag_name("property"))
        {
            let text = |tag| {
                let node = property.children().find(|child| child.has_tag_name(tag))?;
                Some(node.text()?.trim().to_owned())
            };
            self.0.extend(text("name").zip(text("value")));
        }
        Ok(())
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// For the library, which would keep the spaces and line breaks around a value.
    pub(super) fn into_pairs(self) -> BTreeMap<String, String> {
        let without_spaces = |(key, value): (String, String)| {
            let is_list = key.starts_with("dfs.ha.namenodes");
            (key, if is_list { value.split_whitespace().collect() } else { value })
        };
        self.0.into_iter().map(without_spaces).collect()
    }

    /// The URL of the cluster that paths with no scheme are in, unless they are local.
    pub(super) fn default_file_system(&self) -> Option<&str> {
        let url = self.get("fs.defaultFS").or_else(|| self.get("fs.default.name"));
        url.filter(|url| !url.starts_with("file:"))
    }

    /// What to connect to for `hdfs://NAME/`: a name service with several NameNodes, or `HOST:PORT`.
    pub(super) fn namenode(&self, name: &str) -> io::Result<String> {
        let default = self.default_file_system().and_then(|url| url.strip_prefix("hdfs://"));
        let default = default.map(|rest| rest.trim_end_matches('/'));
        let name = Some(name).filter(|name| !name.is_empty()).or(default).ok_or_else(|| {
            io::Error::other(
                "it names no cluster, and fs.defaultFS names none in HDFS; \
                 write hdfs://HOST:PORT/PATH, or set HADOOP_CONF_DIR to the folder that has core-site.xml",
            )
        })?;
        let has_port = name.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
        if has_port || self.get(&format!("dfs.ha.namenodes.{name}")).is_some() {
            return Ok(name.to_owned());
        }
        let is_same_host = |own: &&str| own.rsplit_once(':').is_some_and(|(host, _)| host == name);
        let known = self.get(&format!("dfs.namenode.rpc-address.{name}"));
        Ok(known
            .or(default.filter(is_same_host))
            .map_or_else(|| format!("{name}:{DEFAULT_PORT}"), str::to_owned))
    }

    /// The permissions that new files may have. Hadoop leaves it to each client to apply its umask.
    pub(super) fn allowed_mode(&self) -> io::Result<u32> {
        let text = self.get("fs.permissions.umask-mode").unwrap_or("022");
        let allowed = u32::from_str_radix(text, 8).ok().map(|umask| !umask & 0o777);
        allowed.or_else(|| symbolic_mode(text)).ok_or_else(|| {
            io::Error::other(format!("fs.permissions.umask-mode is {text:?}; write it as in 027"))
        })
    }
}

/// As in `u=rwx,g=r-x,o=`, which lists what is allowed.
fn symbolic_mode(text: &str) -> Option<u32> {
    let bits = |letters: &str, meanings: [(char, u32); 4]| {
        letters.chars().try_fold(0, |all, letter| {
            Some(all | meanings.iter().find(|(own, _)| *own == letter)?.1)
        })
    };
    text.split(',').try_fold(0, |mode, clause| {
        let (who, rights) = clause.trim().split_once('=')?;
        let who = bits(who, [('u', 0o100), ('g', 0o10), ('o', 1), ('a', 0o111)])?;
        Some(mode | (who * bits(rights, [('r', 4), ('w', 2), ('x', 1), ('-', 0)])?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(pairs: &[(&str, &str)]) -> Config {
        let property = |(name, value): &(&str, &str)| {
            format!("<property><name>{name}</name><value>\n {value}\n</value></property>")
        };
        let (mut config, all) = (Config::default(), String::from_iter(pairs.iter().map(property)));
        config.add(&format!("<configuration>{all}</configuration>")).unwrap();
        config
    }

    #[test]
    fn a_name_leads_to_the_namenode_that_hadoop_would_ask() {
        let site = config(&[
            ("fs.defaultFS", "hdfs://main:9000/"),
            ("dfs.ha.namenodes.pair", "a, b"),
            ("dfs.namenode.rpc-address.single", "host:1"),
        ]);
        let names = ["", "main", "pair", "single", "other", "other:2", "[::1]"];
        assert_eq!(
            names.map(|name| site.namenode(name).unwrap()),
            ["main:9000", "main:9000", "pair", "host:1", "other:8020", "other:2", "[::1]:8020"]
        );
        assert_eq!(site.into_pairs()["dfs.ha.namenodes.pair"], "a,b");
        assert!(config(&[("fs.defaultFS", "file:///")]).namenode("").is_err());
    }

    #[test]
    fn a_umask_may_be_octal_or_symbolic() {
        let allowed = |text| config(&[("fs.permissions.umask-mode", text)]).allowed_mode().ok();
        assert_eq!(
            ["027", "u=rwx,g=r-x,o=", "strict"].map(allowed),
            [Some(0o750), Some(0o750), None]
        );
        assert_eq!(config(&[]).allowed_mode().unwrap(), 0o755);
    }
}
