//! Frames into a GIF, or through ffmpeg into an MP4.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use troupe_common::error::{Refusal, no_temporary_file};
use troupe_common::refuse;
use troupe_envs::Picture;

enum Encoder {
    Gif(gif::Encoder<std::fs::File>),
    Mp4(Child),
}

/// The file appears only once it is whole.
pub struct Video {
    path: PathBuf,
    ffmpeg: Option<PathBuf>,
    partial: NamedTempFile,
    /// With the first frame's width and height.
    encoder: Option<(Encoder, [u16; 2])>,
    /// Hundredths of a second that the GIF is behind.
    owed: f64,
}

impl Video {
    pub fn new(path: &Path) -> Result<Self, Refusal> {
        let ffmpeg = match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "gif" => None,
            "mp4" => Some(which::which("ffmpeg").map_err(|_| {
                Refusal("an MP4 needs ffmpeg, which is not on PATH\n  fix: install it, or write a .gif".into())
            })?),
            _ => refuse!("{} is not a video format that troupe writes\n  fix: end it in .gif or .mp4", path.display()),
        };
        crate::commands::output::beside(path)?;
        let partial = NamedTempFile::new().map_err(|error| Refusal(no_temporary_file(&error)))?;
        Ok(Self { path: path.into(), ffmpeg, partial, encoder: None, owed: 0.0 })
    }

    fn start(&self, [width, height]: [u16; 2], rate: f64) -> Result<Encoder> {
        let Some(ffmpeg) = &self.ffmpeg else {
            let mut encoder = gif::Encoder::new(self.partial.reopen()?, width, height, &[])?;
            encoder.set_repeat(gif::Repeat::Infinite)?;
            return Ok(Encoder::Gif(encoder));
        };
        let mut command = Command::new(ffmpeg);
        command.args([
            "-v",
            "error",
            "-y",
            "-f",
            "rawvideo",
            "-pix_fmt",
            "rgb24",
            "-s",
            &format!("{width}x{height}"),
            "-r",
            &rate.to_string(),
            "-i",
            "-",
        ]);
        // Most players take only this pixel format, which needs even sides.
        command
            .args(["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-f", "mp4"])
            .arg(self.partial.path());
        Ok(Encoder::Mp4(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?))
    }

    pub fn add(&mut self, picture: &Picture) -> Result<()> {
        let (size, rate) = ([picture.width.try_into()?, picture.height.try_into()?], picture.frames_per_second);
        ensure!(
            picture.pixels.len() == 3 * picture.width * picture.height && !picture.pixels.is_empty(),
            "a frame's pixels do not fit its size"
        );
        ensure!((0.01..=1e4).contains(&rate), "the environment gives {rate} frames a second");
        let (encoder, first) = match &mut self.encoder {
            Some(started) => started,
            None => self.encoder.insert((self.start(size, rate)?, size)),
        };
        ensure!(size == *first, "the frames change size, from {first:?} to {size:?}");
        match encoder {
            Encoder::Mp4(child) => {
                child.stdin.as_ref().expect("it is piped").write_all(&picture.pixels).context("ffmpeg has stopped")
            }
            Encoder::Gif(encoder) => {
                // Viewers slow down a delay under 0.02 s, so faster frames are thinned.
                self.owed += 100.0 / rate;
                if self.owed >= 2.0 {
                    let frame = gif::Frame {
                        delay: self.owed as u16,
                        ..gif::Frame::from_rgb_speed(size[0], size[1], &picture.pixels, 10)
                    };
                    self.owed -= f64::from(frame.delay);
                    encoder.write_frame(&frame)?;
                }
                Ok(())
            }
        }
    }

    pub fn finish(self) -> Result<()> {
        match self.encoder.context("there was no frame")?.0 {
            Encoder::Gif(encoder) => drop(encoder.into_inner()?),
            Encoder::Mp4(mut child) => ensure!(child.wait()?.success(), "ffmpeg failed, as it says above"),
        }
        Ok(crate::commands::output::write(&self.path, &std::fs::read(self.partial.path())?)?)
    }
}
