//! `metrics.jsonl` and the event files, which always hold the same series.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde_json::Value;
use troupe_common::say;

use crate::{Folder, Progress, events};

/// Records that wait for a full disk. Its checkpoints end the run long before there are so many.
const MOST_WAITING: usize = 100_000;

/// A file that gets whole records, in order, however often a write fails.
struct Log {
    file: File,
    waiting: VecDeque<Vec<u8>>,
}

impl Log {
    fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::options().read(true).append(true).create(true).open(path)?, waiting: VecDeque::new() })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.waiting.truncate(MOST_WAITING);
        while let Some(record) = self.waiting.front() {
            let length = self.file.metadata()?.len();
            // Half a record would spoil the next.
            self.file.write_all(record).inspect_err(|_| drop(self.file.set_len(length)))?;
            self.waiting.pop_front();
        }
        Ok(())
    }
}

pub struct Series {
    metrics: Log,
    events: Log,
    origin: f64,
}

/// Cuts our event files back to `step`. Gives the last step that they hold, and the time in the newest one's name.
///
/// None is removed: a TensorBoard that is reading one would never go on to the next.
fn cut_events(folder: &Path, step: u64) -> io::Result<(u64, u64)> {
    let (mut last_step, mut newest) = (0, 0);
    for entry in fs::read_dir(folder)?.flatten() {
        let time = |name: &str| name.strip_prefix(events::PREFIX)?.strip_suffix(events::SUFFIX)?.parse::<u64>().ok();
        if let Some(time) = entry.file_name().to_str().and_then(time) {
            let file = File::options().read(true).write(true).open(entry.path())?;
            let (bytes, last) = events::kept(BufReader::new(&file), step);
            file.set_len(bytes)?;
            (last_step, newest) = (last_step.max(last), newest.max(time));
        }
    }
    Ok((last_step, newest))
}

impl Series {
    /// Cuts the series back to `progress`, and starts an event file, with any lines that the earlier ones lack.
    ///
    /// The line of an update that is still owed something is cut too, and is written again once it is whole.
    pub fn open(folder: &Folder, progress: &Progress, seconds: f64) -> io::Result<Self> {
        let is_owed = u64::from(progress.owed.is_some());
        let (last_step, newest) = cut_events(&folder.path(), progress.steps.saturating_sub(is_owed))?;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        // TensorBoard reads the files in the order of their names.
        let name = format!("{}{}{}", events::PREFIX, now.as_secs().max(newest + 1), events::SUFFIX);
        let series = Self {
            metrics: Log::open(&folder.metrics_file())?,
            events: Log::open(&folder.file(&name))?,
            origin: now.as_secs_f64() - seconds,
        };
        let (mut reader, mut writer) = (BufReader::new(&series.metrics.file), BufWriter::new(&series.events.file));
        let (mut text, mut read, mut kept) = (Vec::new(), 0, 0);
        writer.write_all(&events::header(series.origin, last_step + 1))?;
        for number in 1.. {
            if reader.read_until(b'\n', &mut text)? == 0 || !text.ends_with(b"\n") {
                break;
            }
            // A line that is spoilt, even into a later update's, is no reason to lose those after it.
            let line: Value = serde_json::from_slice(&text).unwrap_or_default();
            if line.is_null() && !text.trim_ascii().is_empty() {
                let file = folder.metrics_file();
                say::warning(format_args!("line {number} of {} is damaged, and is left as it is", file.display()));
            }
            read += std::mem::take(&mut text).len() as u64;
            if line["update"].as_u64().is_some_and(|update| update + is_owed <= progress.updates) {
                kept = read;
                if line["step"].as_u64() > Some(last_step) {
                    writer.write_all(&events::from_line(&line, series.origin))?;
                }
            }
        }
        writer.into_inner()?;
        series.metrics.file.set_len(kept).map(|()| series)
    }

    /// After an error the line is kept, and written by a later call.
    pub fn append(&mut self, line: &Value) -> io::Result<()> {
        self.metrics.waiting.push_back(format!("{line}\n").into_bytes());
        self.events.waiting.push_back(events::from_line(line, self.origin));
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.metrics.flush().and(self.events.flush())
    }
}
