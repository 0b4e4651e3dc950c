//! Path patterns.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

/// A pattern such as `/users/{id}/*`.
pub(super) struct Pattern {
    pub(super) steps: Vec<Step>,
    /// Whether any further segments, or none, may follow.
    pub(super) open: bool,
}

/// What one segment must be.
pub(super) enum Step {
    Literal(String),
    /// Any one segment. The name is empty for `*`.
    Parameter(String),
}

impl Pattern {
    /// Every path.
    pub(super) const ANY: Self = Self {
        steps: Vec::new(),
        open: true,
    };

    /// Which segment `{name}` stands for.
    pub(super) fn position(&self, name: &str) -> Option<usize> {
        let named = |step: &Step| matches!(step, Step::Parameter(own) if own == name);
        self.steps.iter().position(named)
    }

    /// Greater for a pattern that says more.
    pub(super) fn specificity(&self) -> (usize, usize, bool) {
        let literals = self
            .steps
            .iter()
            .filter(|step| matches!(step, Step::Literal(_)));
        (literals.count(), self.steps.len(), !self.open)
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if !text.starts_with(['/', '*']) {
            return Err(format!("{text:?} must start with \"/\""));
        }
        if text.contains(['?', '#']) {
            return Err(format!(
                "{text:?} has a query or fragment, and rules match only the path"
            ));
        }
        let mut segments: Vec<&str> = text.split('/').filter(|s| !s.is_empty()).collect();
        let is_rest = |last: &mut &str| {
            matches!(*last, "*" | "**") || (last.starts_with("{*") && last.ends_with('}'))
        };
        let open = segments.pop_if(is_rest).is_some();
        let steps = segments.into_iter().map(step).collect::<Result<_, _>>()?;
        Ok(Self { steps, open })
    }
}

fn step(segment: &str) -> Result<Step, String> {
    let braced = segment
        .strip_prefix('{')
        .and_then(|rest| rest.strip_suffix('}'));
    let name = braced.or_else(|| segment.strip_prefix(':'));
    if segment == "*" {
        Ok(Step::Parameter(String::new()))
    } else if name.unwrap_or(segment).contains(['*', '{', '}']) || matches!(segment, "." | "..") {
        Err(format!(
            "{segment:?} is not a segment: write a name, \"{{name}}\" or \"*\" between slashes, \
             and end with \"/*\" to match everything below"
        ))
    } else if let Some(name) = name {
        Ok(Step::Parameter(name.to_owned()))
    } else {
        let literal = percent_decode_str(segment).decode_utf8_lossy();
        Ok(Step::Literal(literal.into_owned()))
    }
}
