//! `metrics.jsonl` and the event file, which always hold the same series.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde_json::Value;

use super::events;

pub struct Series {
    metrics: File,
    events: File,
    origin: f64,
}

impl Series {
    /// Cuts the metrics back to `update`, which came after `seconds`, and writes the events anew from what is left.
    pub fn open(folder: &Path, update: u64, seconds: f64) -> io::Result<Self> {
        for entry in fs::read_dir(folder)?.flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(events::PREFIX) && name.ends_with(events::SUFFIX))
            {
                fs::remove_file(entry.path())?;
            }
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let open = |name: &str| File::options().read(true).append(true).create(true).open(folder.join(name));
        let series = Self {
            metrics: open("metrics.jsonl")?,
            events: open(&format!("{}{now:.0}{}", events::PREFIX, events::SUFFIX))?,
            origin: now - seconds,
        };
        let (mut reader, mut writer, mut text, mut kept) =
            (BufReader::new(&series.metrics), BufWriter::new(&series.events), Vec::new(), 0);
        writer.write_all(&events::header(series.origin))?;
        while reader.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
            // A line that someone has spoilt is no reason to lose those after it.
            let line: Value = serde_json::from_slice(&text).unwrap_or_default();
            match line["update"].as_u64() {
                Some(later) if later > update => break,
                Some(_) => writer.write_all(&events::from_line(&line, series.origin))?,
                None => {}
            }
            kept += std::mem::take(&mut text).len() as u64;
        }
        writer.into_inner()?;
        series.metrics.set_len(kept).map(|()| series)
    }

    pub fn append(&self, line: &Value) -> io::Result<()> {
        for (mut file, bytes) in
            [(&self.metrics, format!("{line}\n").into_bytes()), (&self.events, events::from_line(line, self.origin))]
        {
            let length = file.metadata()?.len();
            // Half a record would spoil the next.
            file.write_all(&bytes).inspect_err(|_| drop(file.set_len(length)))?;
        }
        Ok(())
    }
}
