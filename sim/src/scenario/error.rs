//! What is wrong with a scenario, and where.

use std::fmt;

use toml::de::DeTable;

/// A scenario that cannot be run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScenarioError {
    file: Option<String>,
    line: Option<usize>,
    place: Option<Place>,
    cause: String,
}

impl ScenarioError {
    pub(crate) fn new(cause: impl fmt::Display) -> Self {
        Self {
            file: None,
            line: None,
            place: None,
            cause: cause.to_string(),
        }
    }

    /// The line of the scenario's text that is wrong, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    pub(super) fn from_toml(error: &toml::de::Error, text: &str) -> Self {
        Self {
            line: error.span().map(|span| line_at(text, span.start)),
            ..Self::new(error.message())
        }
    }

    /// Finds the line in the text that the scenario was read from.
    pub(super) fn within(self, text: &str) -> Self {
        let offset = self.place.and_then(|place| place.find(text));
        Self {
            line: offset.map(|offset| line_at(text, offset)),
            ..self
        }
    }

    pub(super) fn in_file(self, file: impl fmt::Display) -> Self {
        Self {
            file: Some(file.to_string()),
            ..self
        }
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text
        .bytes()
        .take(offset)
        .filter(|&byte| byte == b'\n')
        .count()
}

impl fmt::Display for ScenarioError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}, line {line}: ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        match self.place {
            Some(place) => write!(f, "{place}: {}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

impl std::error::Error for ScenarioError {}

/// A table of a scenario, or a key in one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    table: &'static str,
    index: Option<usize>,
    key: Option<&'static str>,
}

impl Place {
    /// A top-level key or table.
    pub fn top(table: &'static str) -> Self {
        Self {
            table,
            index: None,
            key: None,
        }
    }

    /// One of an array of tables.
    pub fn nth(table: &'static str, index: usize) -> Self {
        Self {
            index: Some(index),
            ..Self::top(table)
        }
    }

    pub fn key(self, key: &'static str) -> Self {
        Self {
            key: Some(key),
            ..self
        }
    }

    pub fn error(self, cause: impl fmt::Display) -> ScenarioError {
        ScenarioError {
            place: Some(self),
            ..ScenarioError::new(cause)
        }
    }

    pub fn require(self, holds: bool, cause: impl fmt::Display) -> Result<(), ScenarioError> {
        if holds {
            Ok(())
        } else {
            Err(self.error(cause))
        }
    }

    /// The offset of the key, or of its table if the key was left out.
    fn find(self, text: &str) -> Option<usize> {
        let root = DeTable::parse(text).ok()?;
        let mut value = root.get_ref().get(self.table)?;
        if let Some(index) = self.index {
            value = value.get_ref().get(index)?;
        }
        let inner = self.key.and_then(|key| value.get_ref().get(key));
        Some(inner.unwrap_or(value).span().start)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = self.table;
        match (self.index, self.key) {
            (Some(index), Some(key)) => write!(f, "`{key}` of [[{table}]] {}", index + 1),
            (Some(index), None) => write!(f, "[[{table}]] {}", index + 1),
            (None, Some(key)) => write!(f, "`{key}` of [{table}]"),
            (None, None) => write!(f, "`{table}`"),
        }
    }
}
