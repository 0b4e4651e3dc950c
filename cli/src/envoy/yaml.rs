//! The files of envoyproxy/ratelimit, as they are written.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::{Spanned, UserMessageFormatter};

const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    pub domain: Spanned<String>,
    pub descriptors: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Descriptor {
    pub key: Spanned<String>,
    pub value: Option<String>,
    pub rate_limit: Option<Spanned<RateLimit>>,
    pub descriptors: Option<Vec<Descriptor>>,
    #[serde(default)]
    pub shadow_mode: bool,
    #[serde(default)]
    pub share_threshold: bool,
    quota_mode: Option<Spanned<bool>>,
    detailed_metric: Option<Spanned<bool>>,
    value_to_metric: Option<Spanned<bool>>,
    metadata: Option<Spanned<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub unit: Option<Spanned<String>>,
    pub requests_per_unit: Option<u32>,
    #[serde(default)]
    pub unlimited: bool,
    pub name: Option<String>,
    pub replaces: Option<Vec<Replaced>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replaced {
    pub name: Spanned<String>,
}

impl Descriptor {
    /// The line of a setting that Driftgate cannot honour, and why.
    pub fn unsupported(&self) -> Option<(u64, String)> {
        let quota_mode = line_if_on(&self.quota_mode).map(|line| {
            (
                line,
                "quota_mode",
                "a request is charged to all of its limits or to none",
            )
        });
        let metadata = self.metadata.as_ref().map(|map| {
            (
                map.referenced.line(),
                "metadata",
                "answers carry no dynamic metadata",
            )
        });
        let (line, key, why) = quota_mode.or(metadata)?;
        Some((
            line,
            format!("`{key}` cannot be honoured ({why}): remove it"),
        ))
    }

    /// The settings that would put values into metrics, with their lines. They change no decision.
    pub fn statistics(&self) -> impl Iterator<Item = (&'static str, u64)> {
        [
            ("detailed_metric", &self.detailed_metric),
            ("value_to_metric", &self.value_to_metric),
        ]
        .into_iter()
        .filter_map(|(key, flag)| Some((key, line_if_on(flag)?)))
    }
}

fn line_if_on(flag: &Option<Spanned<bool>>) -> Option<u64> {
    let flag = flag.as_ref().filter(|flag| flag.value)?;
    Some(flag.referenced.line())
}

/// The files that `path` stands for: itself, or those of a directory that are not hidden.
pub fn files(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let cannot_list = || format!("cannot list {}", path.display());
    let mut files = Vec::new();
    for entry in fs::read_dir(path).with_context(cannot_list)? {
        let entry = entry.with_context(cannot_list)?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") && entry.path().is_file() {
            files.push(entry.path());
        }
    }
    ensure!(!files.is_empty(), "{} holds no files", path.display());
    files.sort();
    Ok(files)
}

pub fn read(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "{} is larger than {} MiB",
        path.display(),
        MAX_FILE_BYTES >> 20
    );
    Ok(text)
}

pub fn parse(text: &str) -> anyhow::Result<Vec<Document>> {
    let options = serde_saphyr::options! {
        // A snippet could put a descriptor's value, which may be an API key, into the log.
        with_snippet: false,
        // Templates often quote numbers.
        coerce_quoted_scalars: true,
        // As in the YAML 1.1 that the format's own reader follows.
        legacy_octal_numbers: true,
        // One anchored `rate_limit` may serve any number of descriptors.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    let documents = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| anyhow!(error.render_with_formatter(&UserMessageFormatter)))?;
    ensure!(
        !documents.is_empty(),
        "the file is empty: it needs a `domain`"
    );
    Ok(documents)
}
