//! What is wrong with a configuration, and where.

use std::fmt;

/// A configuration that cannot be used. It names the file and line, or the variable, at fault.
///
/// The line itself is not quoted, because it may hold a token.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    origin: Option<String>,
    line: Option<usize>,
    message: String,
}

impl ConfigError {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self {
            origin: None,
            line: None,
            message: message.to_string(),
        }
    }

    /// Names the file or variable, unless a more exact origin is known already.
    pub(crate) fn within(mut self, origin: impl fmt::Display) -> Self {
        self.origin.get_or_insert_with(|| origin.to_string());
        self
    }

    pub(crate) fn on_line(mut self, line: usize) -> Self {
        self.line = Some(line);
        self
    }

    /// The line at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.origin, self.line) {
            (Some(origin), Some(line)) => write!(f, "{origin}, line {line}: ")?,
            (Some(origin), None) => write!(f, "{origin}: ")?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}

/// A value that is well-formed but not acceptable. The loader finds the line of its key.
#[derive(Debug)]
pub(crate) struct Invalid {
    pub(super) section: &'static str,
    /// Which table, in a section that repeats.
    pub(super) index: Option<usize>,
    pub(super) key: String,
    /// Which entry, if the key's value is a table.
    pub(super) entry: Option<String>,
    pub(super) message: String,
}

impl Invalid {
    pub(crate) fn at(
        section: &'static str,
        index: Option<usize>,
        key: &str,
        message: impl fmt::Display,
    ) -> Self {
        Self {
            section,
            index,
            key: key.to_owned(),
            entry: None,
            message: message.to_string(),
        }
    }

    pub(super) fn entry(self, entry: Option<String>) -> Self {
        Self { entry, ..self }
    }
}

/// For a configuration that was built in code, and so has no lines.
impl From<Invalid> for ConfigError {
    fn from(invalid: Invalid) -> Self {
        let Invalid { section, key, .. } = &invalid;
        Self::new(&invalid.message).within(match invalid.index {
            Some(index) => format!("{section}[{index}].{key}"),
            None => format!("{section}.{key}"),
        })
    }
}
