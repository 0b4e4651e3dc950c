//! Turns a possibly gzipped stream into numbered lines, with some look-ahead.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::Fault;

/// The longest line, in bytes.
pub(super) const MAX_LINE: usize = 1 << 20;
/// The most lines in a file. Together with [`MAX_LINE`] it bounds what a gzip bomb can cost.
const MAX_LINES: u64 = 100_000_000;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(super) struct Lines<'a> {
    source: BufReader<Box<dyn Read + 'a>>,
    ahead: VecDeque<Vec<u8>>,
    taken: u64,
    after_carriage_return: bool,
}

impl<'a> Lines<'a> {
    pub fn new(mut reader: impl Read + 'a) -> Result<Self, Fault> {
        let mut magic = Vec::new();
        reader
            .by_ref()
            .take(2)
            .read_to_end(&mut magic)
            .map_err(Fault::new)?;
        let gzipped = magic == GZIP_MAGIC;
        let whole = Cursor::new(magic).chain(reader);
        let bytes: Box<dyn Read + 'a> = if gzipped {
            Box::new(MultiGzDecoder::new(whole))
        } else {
            Box::new(whole)
        };
        let text = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes);
        Ok(Self {
            source: BufReader::with_capacity(1 << 16, Box::new(text)),
            ahead: VecDeque::new(),
            taken: 0,
            after_carriage_return: false,
        })
    }

    /// Puts the next line in `line` and returns its number.
    pub fn next(&mut self, line: &mut Vec<u8>) -> Result<Option<u64>, Fault> {
        if let Some(ahead) = self.ahead.pop_front() {
            *line = ahead;
        } else if !self.read(line)? {
            return Ok(None);
        }
        self.taken += 1;
        Ok(Some(self.taken))
    }

    /// The line `distance` after the next one.
    pub fn peek(&mut self, distance: usize) -> Result<Option<&[u8]>, Fault> {
        while self.ahead.len() <= distance {
            let mut line = Vec::new();
            if !self.read(&mut line)? {
                return Ok(None);
            }
            self.ahead.push_back(line);
        }
        Ok(Some(&self.ahead[distance]))
    }

    /// Drops lines that [`Self::peek`] has shown.
    pub fn skip(&mut self, count: usize) {
        self.ahead.drain(..count);
        self.taken += count as u64;
    }

    fn read(&mut self, line: &mut Vec<u8>) -> Result<bool, Fault> {
        let number = self.taken + self.ahead.len() as u64 + 1;
        line.clear();
        loop {
            let buffer = match self.source.fill_buf() {
                Ok([]) => return Ok(!line.is_empty()),
                Ok(buffer) => buffer,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(Fault::at(
                        number,
                        "the gzip data ends early: the file is cut short",
                    ));
                }
                Err(error) => return Err(Fault::at(number, error)),
            };
            if std::mem::take(&mut self.after_carriage_return) && buffer[0] == b'\n' {
                self.source.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let length = end.unwrap_or(buffer.len());
            line.extend_from_slice(&buffer[..length]);
            self.after_carriage_return = buffer.get(length) == Some(&b'\r');
            self.source.consume(length + usize::from(end.is_some()));
            if line.len() > MAX_LINE {
                return Err(Fault::at(
                    number,
                    "the line is longer than the limit of 1 MiB; a trace has one request on each line",
                ));
            }
            if number > MAX_LINES {
                return Err(Fault::at(
                    number,
                    "the file has more than the limit of 100 million lines; split it",
                ));
            }
            if end.is_some() {
                return Ok(true);
            }
        }
    }
}
