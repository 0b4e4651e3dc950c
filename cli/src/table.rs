//! A titled table of text, and how it looks in a terminal.

use std::fmt;

pub struct Table {
    pub title: &'static str,
    pub headings: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(
        title: &'static str,
        headings: [&'static str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let row = |cells: [String; N]| cells.iter().map(|cell| printable(cell)).collect();
        Self {
            title,
            headings: headings.into(),
            rows: rows.into_iter().map(row).collect(),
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
        // One very long cell should not push every other row's cells off the screen.
        const WIDEST: usize = 60;
        let rows = self
            .rows
            .iter()
            .map(|row| row.iter().map(String::as_str).collect());
        let lines: Vec<Vec<&str>> = std::iter::once(self.headings.clone()).chain(rows).collect();
        let widest = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
        let widths: Vec<_> = (0..self.headings.len()).filter_map(widest).collect();

        f.write_str(self.title)?;
        for line in &lines {
            let pad = |(cell, &width): (&&str, &usize)| format!("  {cell:0$}", width.min(WIDEST));
            let line: String = line.iter().zip(&widths).map(pad).collect();
            write!(f, "\n{}", line.trim_end())?;
        }
        Ok(())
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
