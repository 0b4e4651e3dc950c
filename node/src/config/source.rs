//! Reads a configuration's text, with the environment laid over it, and places its errors.

use std::{fs::File, io::Read, ops::Range, path::Path};

use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::{Config, ConfigError, Invalid, env::Variable};

/// Room for about a million per-key overrides.
const MAX_FILE_BYTES: usize = 64 << 20;

/// Reads a configuration, secret or certificate file.
pub(crate) fn read_text(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| ConfigError::new(format!("cannot read it: {error}")));
    let text = read.and_then(check_size).and_then(|()| {
        String::from_utf8(bytes).map_err(|error| {
            ConfigError::new("this is not UTF-8 text; save the file as UTF-8")
                .on_line(line_at(error.as_bytes(), error.utf8_error().valid_up_to()))
        })
    });
    text.map_err(|error| error.within(path.display()))
}

fn check_size(bytes: usize) -> Result<(), ConfigError> {
    if bytes > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(ConfigError::new(format!(
            "it is larger than the limit of {limit} MiB"
        )));
    }
    Ok(())
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|&&b| b == b'\n').count()
}

/// A file's text and the variables that override it.
///
/// A variable's values are given positions past the end of the text, one for each variable, so
/// that the position in any error leads back to a line or to a variable.
pub(super) struct Source<'a> {
    pub(super) text: &'a str,
    pub(super) variables: &'a [Variable],
}

impl<'a> Source<'a> {
    pub(super) fn config(&self) -> Result<Config, ConfigError> {
        check_size(self.text.len())?;
        let config = Config::deserialize(Deserializer::from(self.document()?))
            .map_err(|error| self.error(error.span(), error.message()))?;
        match config.validate() {
            Ok(_) => Ok(config),
            Err(invalid) => Err(self.error(self.find(&invalid), &invalid.message)),
        }
    }

    fn document(&self) -> Result<Spanned<DeTable<'a>>, ConfigError> {
        let mut document =
            DeTable::parse(self.text).map_err(|error| self.error(error.span(), error.message()))?;
        for (index, variable) in self.variables.iter().enumerate() {
            let start = self.text.len() + 1 + index;
            let span = start..start + 1;
            let section = document
                .get_mut()
                .entry(Spanned::new(span.clone(), variable.section.into()))
                .or_insert(Spanned::new(span.clone(), DeValue::Table(DeTable::new())));
            if let DeValue::Table(section) = section.get_mut() {
                let mut value = variable.value();
                if let DeValue::Array(items) = &mut value {
                    let moved = |item: &Spanned<DeValue<'a>>| {
                        Spanned::new(span.clone(), item.get_ref().clone())
                    };
                    *items = items.iter().map(moved).collect();
                }
                let key = Spanned::new(span.clone(), variable.key.as_str().into());
                section.insert(key, Spanned::new(span, value));
            }
        }
        Ok(document)
    }

    /// The position of the key at fault, or of its table when the key is not written.
    fn find(&self, invalid: &Invalid) -> Option<Range<usize>> {
        let document = self.document().ok()?;
        let section = document.get_ref().get(invalid.section)?;
        let mut nearest = match invalid.index {
            Some(index) => section.get_ref().get(index)?,
            None => section,
        };
        for key in [&invalid.key].into_iter().chain(&invalid.entry) {
            nearest = nearest.get_ref().get(key.as_str()).unwrap_or(nearest);
        }
        Some(nearest.span())
    }

    fn error(&self, span: Option<Range<usize>>, message: &str) -> ConfigError {
        let error = ConfigError::new(message);
        let Some(Range { start, .. }) = span else {
            return error;
        };
        let variable = start.checked_sub(self.text.len() + 1);
        match variable.and_then(|index| self.variables.get(index)) {
            Some(variable) => error.within(&variable.name),
            None => error.on_line(line_at(self.text.as_bytes(), start)),
        }
    }
}
