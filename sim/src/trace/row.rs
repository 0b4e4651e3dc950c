//! The fields of one line, whatever its format.

use std::ops::Range;

/// Reused from line to line, so that reading allocates nothing.
#[derive(Default)]
pub(super) struct Row {
    text: Vec<u8>,
    fields: Vec<Range<usize>>,
}

impl Row {
    pub fn clear(&mut self) {
        self.text.clear();
        self.fields.clear();
    }

    /// Sets a field. Space around a value is not part of it.
    pub fn set(&mut self, column: usize, value: &[u8]) {
        if self.fields.len() <= column {
            self.fields.resize(column + 1, 0..0);
        }
        let start = self.text.len();
        self.text.extend_from_slice(value.trim_ascii());
        self.fields[column] = start..self.text.len();
    }

    pub fn push(&mut self, value: &[u8]) {
        self.set(self.fields.len(), value);
    }

    /// A field that the line lacks is empty.
    pub fn get(&self, column: usize) -> &[u8] {
        self.fields
            .get(column)
            .map_or(&[], |range| &self.text[range.clone()])
    }

    /// The number of fields up to the last one that has a value.
    pub fn width(&self) -> usize {
        self.fields
            .iter()
            .rposition(|range| !range.is_empty())
            .map_or(0, |last| last + 1)
    }

    /// The values in `columns`, with a space between them.
    pub fn join<'a>(&'a self, columns: &[usize], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        if let [column] = columns {
            return self.get(*column);
        }
        scratch.clear();
        for &column in columns {
            scratch.extend_from_slice(self.get(column));
            scratch.push(b' ');
        }
        scratch.trim_ascii()
    }

    pub fn to_strings(&self) -> Vec<String> {
        (0..self.width())
            .map(|column| String::from_utf8_lossy(self.get(column)).into())
            .collect()
    }
}
