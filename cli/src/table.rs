//! A table of text, and how it looks in a terminal.

use std::fmt;

use comfy_table::{CellAlignment, presets};

pub struct Table {
    /// Empty for a table of figures, which the text around it explains.
    pub title: &'static str,
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
    /// So many columns are aligned left, and those after them right.
    labels: usize,
}

impl Table {
    pub fn new<const N: usize>(
        title: &'static str,
        headings: [&'static str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        Self {
            title,
            ..Self::of_figures(headings, N, rows)
        }
    }

    /// A table whose first `labels` columns name the figures in the rest.
    pub fn of_figures<const N: usize>(
        headings: [&'static str; N],
        labels: usize,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let row = |cells: [String; N]| cells.iter().map(|cell| printable(cell)).collect();
        Self {
            title: "",
            headings: headings.into(),
            rows: rows.into_iter().map(row).collect(),
            labels,
        }
    }
}

/// Escapes control characters, with which a client's key could steer an operator's terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(&self.headings)
            .add_rows(&self.rows);
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((0, 2));
            if index >= self.labels {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        let text = table.trim_fmt();
        if self.title.is_empty() {
            return f.write_str(&text);
        }
        f.write_str(self.title)?;
        text.lines().try_for_each(|line| write!(f, "\n  {line}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_control_characters_are_shown_not_obeyed() {
        let rows = [["é\x1b[2J".to_owned(), "1".to_owned()]];
        let table = Table::new("Keys", ["Key", "Refused"], rows);
        assert_eq!(
            table.to_string(),
            "Keys\n  Key         Refused\n  é\\u{1b}[2J  1"
        );
    }
}
