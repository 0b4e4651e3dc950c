//! Turns the YAML's descriptors into fixed-window policies and the tree that finds them.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use driftgate::{Algorithm, EnvoyConfig, Limit, PolicySpec};
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use serde_saphyr::Spanned;
use xxhash_rust::xxh3::xxh3_64;

use super::domains::{Branch, Domains, Level, RateLimit, window};
use super::yaml::{self, Descriptor};

/// What the `[envoy]` section comes to.
#[derive(Default)]
pub struct Loaded {
    pub domains: Domains,
    pub policies: Vec<PolicySpec>,
    /// Every file and directory that was read.
    pub sources: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

pub fn load(config: &EnvoyConfig) -> anyhow::Result<Loaded> {
    let mut builder = Builder::new(config);
    let (mut domains, mut sources) = (Domains::default(), config.files.clone());
    let mut warnings = Vec::new();
    for path in &config.files {
        for file in yaml::files(path)? {
            builder
                .add_file(&mut domains, &yaml::read(&file)?)
                .with_context(|| file.display().to_string())?;
            for (key, line) in std::mem::take(&mut builder.ignored) {
                warnings.push(format!(
                    "{}, line {line}: `{key}` is ignored: values can be secrets, so they never go \
                     into metrics",
                    file.display()
                ));
            }
            sources.push(file);
        }
    }
    for &limit in &config.overrides {
        builder.add_policy(override_policy(limit), limit, false);
    }
    Ok(Loaded {
        domains,
        policies: builder.policies,
        sources,
        warnings,
    })
}

/// The policy that stands for a limit which Envoy sends in a descriptor.
pub(super) fn override_policy(limit: Limit) -> String {
    format!("override.{limit}")
}

struct Builder<'a> {
    config: &'a EnvoyConfig,
    policies: Vec<PolicySpec>,
    names: HashSet<String>,
    /// The settings of the current file that have no effect, each with the first line that has it.
    ignored: BTreeMap<&'static str, u64>,
}

/// The way from a domain down to a descriptor.
#[derive(Clone)]
struct Place<'a> {
    domain: &'a str,
    /// Keys and values.
    steps: Vec<(&'a str, &'a str)>,
}

fn fault<T>(at: &Spanned<T>, what: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("line {}: {what}", at.referenced.line())
}

impl<'a> Builder<'a> {
    fn new(config: &'a EnvoyConfig) -> Self {
        Self {
            config,
            policies: Vec::new(),
            names: HashSet::new(),
            ignored: BTreeMap::new(),
        }
    }

    fn add_file(&mut self, domains: &mut Domains, text: &str) -> anyhow::Result<()> {
        for document in yaml::parse(text)? {
            let domain = &document.domain.value;
            if domain.is_empty() {
                return Err(fault(&document.domain, "`domain` is empty"));
            }
            let level = domains.by_name.entry(domain.clone()).or_default();
            let place = Place {
                domain,
                steps: Vec::new(),
            };
            for descriptor in document.descriptors.iter().flatten() {
                self.add_descriptor(level, descriptor, &place)?;
            }
        }
        Ok(())
    }

    fn add_descriptor(
        &mut self,
        level: &mut Level,
        descriptor: &Descriptor,
        above: &Place,
    ) -> anyhow::Result<()> {
        let key = &descriptor.key;
        let value = descriptor.value.as_deref().unwrap_or_default();
        let is_wildcard = value.contains('*');
        if let Some((line, why)) = descriptor.unsupported() {
            return Err(anyhow!("line {line}: {why}"));
        }
        for (setting, line) in descriptor.statistics() {
            self.ignored.entry(setting).or_insert(line);
        }
        if key.value.is_empty() || key.value.contains('*') {
            return Err(fault(
                key,
                "`key` must be a name: only a `value` can hold a wildcard",
            ));
        }
        if descriptor.share_threshold && !is_wildcard {
            return Err(fault(key, "`share_threshold` needs a `value` with a `*`"));
        }

        let mut place = above.clone();
        place.steps.push((&key.value, value));
        let limit = descriptor.rate_limit.as_ref();
        let limit = limit.map(|limit| self.add_limit(limit, descriptor.shadow_mode, &place));
        let mut branch = Branch {
            limit: limit.transpose()?,
            counts_by_value: value.is_empty() || (is_wildcard && !descriptor.share_threshold),
            below: Level::default(),
        };
        for nested in descriptor.descriptors.iter().flatten() {
            self.add_descriptor(&mut branch.below, nested, &place)?;
        }

        let choices = level.entry(key.value.clone()).or_default();
        let repeated = if is_wildcard {
            let repeated = choices.wildcards.iter().any(|(other, _)| other == value);
            choices.wildcards.push((value.to_owned(), branch));
            repeated
        } else if value.is_empty() {
            choices.any.replace(branch).is_some()
        } else {
            choices.exact.insert(value.to_owned(), branch).is_some()
        };
        if repeated {
            let what = format!(
                "an earlier descriptor has the key {:?} and the same value",
                key.value
            );
            return Err(fault(key, what));
        }
        Ok(())
    }

    fn add_limit(
        &mut self,
        written: &Spanned<yaml::RateLimit>,
        shadow: bool,
        place: &Place,
    ) -> anyhow::Result<RateLimit> {
        let yaml::RateLimit {
            unit,
            requests_per_unit,
            unlimited,
            name,
            replaces,
        } = &written.value;
        let mut limit = RateLimit {
            policy: None,
            requests_per_unit: requests_per_unit.unwrap_or_default(),
            unit: Unit::Unknown,
            name: name.clone().unwrap_or_default(),
            replaces: Vec::new(),
            paid_afterwards: false.into(),
        };
        for yaml::Replaced { name } in replaces.iter().flatten() {
            if name.value.is_empty() || name.value == limit.name {
                return Err(fault(name, "`replaces` must name another limit"));
            }
            limit.replaces.push(name.value.clone());
        }

        let unit = match (unit, unlimited) {
            (None, true) => return Ok(limit),
            (Some(unit), true) => return Err(fault(unit, "an `unlimited` limit has no `unit`")),
            (None, false) => {
                return Err(fault(
                    written,
                    "`rate_limit` needs a `unit`, or `unlimited: true`",
                ));
            }
            (Some(unit), false) => unit,
        };
        limit.unit = Unit::from_str_name(&unit.value.to_uppercase()).unwrap_or(Unit::Unknown);
        let period = window(limit.unit).ok_or_else(|| {
            let known = "second, minute, hour, day, week, month or year";
            fault(
                unit,
                format!("`unit` is {:?}; it can be {known}", unit.value),
            )
        })?;
        let policy = self.policy_name(&limit.name, place);
        self.add_policy(
            policy.clone(),
            Limit::new(limit.requests_per_unit.into(), period),
            shadow,
        );
        limit.policy = Some(policy);
        Ok(limit)
    }

    /// `domain.name`, or else `domain.key.key`.
    ///
    /// Policy names go into headers and metrics, and values can be secrets, so descriptors that
    /// differ by value are told apart by a hash.
    fn policy_name(&mut self, name: &str, place: &Place) -> String {
        let mut parts = vec![place.domain];
        if name.is_empty() {
            parts.extend(place.steps.iter().map(|(key, _)| key));
        } else {
            parts.push(name);
        }
        let wanted = parts.join(".");
        let printable = |c: char| {
            if c == ' ' || c.is_ascii_graphic() {
                c
            } else {
                '_'
            }
        };
        let mut policy: String = wanted.chars().map(printable).take(200).collect();
        let by_value = name.is_empty() && place.steps.iter().any(|(_, value)| !value.is_empty());
        if by_value || policy != wanted || self.names.contains(&policy) {
            let mut path = place.domain.to_owned();
            path.extend(
                place
                    .steps
                    .iter()
                    .flat_map(|&(key, value)| ["\0", key, "\0", value]),
            );
            policy = format!("{policy}-{:012x}", xxh3_64(path.as_bytes()) >> 16);
        }
        self.names.insert(policy.clone());
        policy
    }

    fn add_policy(&mut self, name: String, limit: Limit, shadow: bool) {
        let usual = PolicySpec::new(name, limit);
        self.policies.push(PolicySpec {
            algorithm: Algorithm::FixedWindow,
            overshoot: self.config.overshoot,
            max_wait: self.config.max_wait.unwrap_or(usual.max_wait),
            shadow,
            ..usual
        });
    }
}

#[cfg(test)]
mod tests;
