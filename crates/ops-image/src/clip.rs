//! The SampleFrames op.

use std::sync::Arc;

use feedline_core::{FileReader, Files, Scope};
use feedline_op_kit::prelude::*;

use crate::field::is_clip;

const MAX_FRAMES: u32 = 1 << 16;

/// Where [`SampleFrames`] takes its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FrameSampling {
    /// One span, at a random position.
    Random,
    /// One span, in the middle.
    Center,
    /// The middle frame of each of `num_frames` equal segments.
    Uniform,
    /// A random frame from each such segment.
    Segments,
}

define_op! {
    /// Samples a clip's frames from a video, and reads only their files.
    ///
    /// The video is a list of paths or encoded images, to be followed by `DecodeImage`, or an array
    /// of frames. A video that is too short repeats its last frame, and is counted as
    /// `clips_padded`.
    ///
    /// In Python: `ops.SampleFrames(16, stride=2)`
    SampleFrames(
        /// The number of frames in a clip.
        num_frames: u32,
    ) {
        /// The distance between frames, for `random` and `center`.
        stride: u32 = 1,
        /// One span at a `random` position or in the `center`; or one frame from each of
        /// `num_frames` equal segments: the middle one (`uniform`) or a random one (`segments`).
        sampling: FrameSampling = FrameSampling::Random,
        /// The field to transform (default: `video`).
        field: Option<String> = None,
    }
}

impl SampleFrames {
    /// Chooses frames from a video of `total` > 0 frames. Also returns whether it was too short.
    #[doc(hidden)]
    pub fn choose(&self, total: u64, rng: &mut Rng) -> (Vec<u64>, bool) {
        let count = u64::from(self.num_frames);
        let stride = u64::from(self.stride);
        let span = (count - 1) * stride + 1;
        let room = total.saturating_sub(span);
        let in_part = |part: u64, fraction: f64| {
            ((part as f64 + fraction) * total as f64 / count as f64) as u64
        };
        let (frames, needed): (Vec<u64>, u64) = match self.sampling {
            FrameSampling::Uniform => ((0..count).map(|part| in_part(part, 0.5)).collect(), count),
            FrameSampling::Segments => {
                ((0..count).map(|part| in_part(part, rng.uniform(0.0, 1.0))).collect(), count)
            }
            stretch => {
                let start =
                    if stretch == FrameSampling::Center { room / 2 } else { rng.below(room + 1) };
                ((0..count).map(|at| start + at * stride).collect(), span)
            }
        };
        (frames.into_iter().map(|frame| frame.min(total - 1)).collect(), total < needed)
    }
}

struct Sampler {
    op: SampleFrames,
    position: OpPosition,
    field: usize,
    files: Option<Arc<dyn FileReader>>,
}

impl Behaviour for SampleFrames {
    const RANDOM: bool = true;

    fn uses_rng(&self) -> bool {
        matches!(self.sampling, FrameSampling::Random | FrameSampling::Segments)
    }

    fn opens_files(&self) -> bool {
        true
    }

    fn check(&self) -> Result<()> {
        ensure((1..=MAX_FRAMES).contains(&self.num_frames) && self.stride > 0, || {
            format!("num_frames must be from 1 to {MAX_FRAMES}, and stride at least 1")
        })
    }

    fn bind(&self, schema: &mut Schema, position: OpPosition) -> Result<Binding> {
        let is_video = |field: &Field| field.kind == Kind::Frames || is_clip(field);
        let field = find_field(schema, self.field.as_deref(), &["video"], is_video)?;
        let video = &mut schema.fields[field];
        match (video.kind, video.shape.as_deref_mut()) {
            (Kind::Frames | Kind::Object, _) => {
                video.kind = Kind::Frames;
                video.shape = Some(vec![Some(self.num_frames as usize)]);
            }
            (_, Some([frames, ..])) => *frames = Some(self.num_frames as usize),
            (Kind::Unknown, _) => {}
            _ => {
                let advice = "for a video file, use feedline.video.DecodeVideo";
                return Err(wrong_type(video, "frames", advice));
            }
        }
        video.nullable = false;
        let reader =
            |files: &Arc<dyn Files>| files.reader(&schema.fields[field].name, &Scope::default());
        let files = schema.home.0.as_ref().map(reader).transpose()?;
        Ok(Binding::Joint(Box::new(Sampler { op: self.clone(), position, field, files })))
    }
}

impl Sampler {
    fn read(&self, frame: &Value, cx: &mut Context) -> Result<Value, Fault> {
        match (frame, &self.files) {
            (Value::Bytes(bytes), _) => Ok(Value::Bytes(Buffer::copy_of(bytes)?)),
            (Value::Text(path), Some(files)) => files.read_for_sample(path, cx).map(Value::Bytes),
            _ => Err(Fault::bad_data("a frame is neither a path nor an image file")),
        }
    }
}

impl JointKernel for Sampler {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let video = take_loaded(fields, self.field)?;
        let total = match &video {
            Value::List(frames) => frames.len(),
            Value::Array(array) => array.shape().first().copied().unwrap_or(0),
            Value::Object(_) => {
                return Err(Fault::fatal(
                    "it cannot take a list from a callable; put it before that",
                ));
            }
            _ => 0,
        };
        if total == 0 {
            return Err(Fault::bad_data("the video has no frames"));
        }
        let (chosen, is_short) = self.op.choose(total as u64, &mut cx.rng(self.position));
        cx.meter.count("clips_padded", is_short.into());
        match video {
            Value::List(frames) => {
                let clip = chosen.iter().map(|&at| self.read(&frames[at as usize], cx));
                fields.put(self.field, Value::List(clip.collect::<Result<_, _>>()?));
            }
            Value::Array(array) => {
                let mut shape = Shape::from(array.shape());
                let len = array.bytes().len() / total;
                shape[0] = chosen.len();
                let output = fields.claim(self.field, array.dtype(), &shape)?;
                for (to, &from) in chosen.iter().enumerate() {
                    output[to * len..][..len]
                        .copy_from_slice(array.view().row(from as usize).bytes);
                }
            }
            _ => unreachable!("it has frames"),
        }
        Ok(())
    }
}
