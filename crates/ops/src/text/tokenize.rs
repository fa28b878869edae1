//! The Tokenize op.

use std::sync::Arc;

use feedline_core::{
    Binding, Context, DType, Error, Fault, Field, Fields, JointKernel, Kind, Place, Result, Schema,
    Value,
};

use super::field::find_text;
use super::loading::{Loaded, load};
use super::whisper::{is_whisper, label_frame};
use crate::define::{Behaviour, define_op, ensure};

define_op! {
    /// Turns a string, or bytes in UTF-8, into the int64 ids that Hugging Face's tokenizers gives.
    ///
    /// The file's own padding and truncation are not used. Bytes that are no UTF-8 are a bad sample.
    /// With Whisper's tokenizer, the result is the model's `labels`: with the language and the task,
    /// and without the start token.
    Tokenize(
        /// The path of a `tokenizer.json`, or of its folder.
        #[schemars(extend("format" = "path"))]
        tokenizer: String,
    ) {
        /// Whether the tokenizer adds its own, such as `[CLS]`.
        add_special_tokens: bool = true,
        /// A token to put after each text, such as `"<|endoftext|>"`.
        eos: Option<String> = None,
        /// The most tokens, special ones included. A text that loses its end is counted as
        /// `texts_truncated` in the loader's statistics.
        max_length: Option<u32> = None,
        /// The field to change in place. By default `text`, or the only string unless it may be
        /// metadata such as an id. That becomes `input_ids`, or `labels` for Whisper.
        field: Option<String> = None,
        /// For a multilingual Whisper, the code of the spoken language, such as `"en"`.
        language: Option<String> = None,
        /// For Whisper, `"transcribe"` (the default) or `"translate"`.
        task: Option<String> = None,
    }
}

struct Encoder {
    loaded: Arc<Loaded>,
    field: usize,
    /// The ids around the text's, which `None` stands for.
    frame: Vec<Option<u32>>,
    /// The most tokens of the text itself.
    room: usize,
    pad_id: Option<u32>,
    /// The field's new name, unless one was asked for.
    output: &'static str,
}

impl Tokenize {
    fn encoder(&self, field: usize) -> Result<Encoder> {
        let loaded = load(&self.tokenizer)?;
        let id_of = |token: &str| {
            let missing = || Error::Argument(format!("the tokenizer has no token {token:?}"));
            loaded.tokenizer.token_to_id(token).ok_or_else(missing)
        };
        let eos = self.eos.as_deref().map(id_of).transpose()?;
        let makes_labels = self.add_special_tokens && is_whisper(&loaded);
        ensure(makes_labels || (self.language.is_none() && self.task.is_none()), || {
            "language and task require Whisper's tokenizer, with add_special_tokens".into()
        })?;
        let mut frame = if makes_labels {
            label_frame(&loaded, self.language.as_deref(), self.task.as_deref())?
        } else if self.add_special_tokens {
            loaded.frame.clone()
        } else {
            vec![None]
        };
        frame.extend(eos.map(Some));
        let added = frame.iter().flatten().count();
        let most = self.max_length.map_or(usize::MAX, |most| most as usize);
        ensure(most > added, || {
            format!("max_length must be above the {added} special tokens, not {most}")
        })?;
        let pad_id = loaded.pad_id.or(eos);
        let output = if makes_labels { "labels" } else { "input_ids" };
        Ok(Encoder { loaded, field, frame, room: most - added, pad_id, output })
    }
}

impl Behaviour for Tokenize {
    fn results_version(&self) -> u32 {
        load(&self.tokenizer).map_or(0, |loaded| loaded.hash as u32).wrapping_add(Self::VERSION)
    }

    fn check(&self) -> Result<()> {
        self.encoder(0).map(drop)
    }

    fn bind(&self, schema: &mut Schema, _: Place) -> Result<Binding> {
        let field = find_text(schema, self.field.as_deref())?;
        let encoder = self.encoder(field)?;
        let old = &schema.fields[field];
        ensure(matches!(old.kind, Kind::Text | Kind::Bytes | Kind::Unknown), || {
            format!("it needs a string, but {:?} is {}", old.name, old.type_name())
        })?;
        ensure(self.field.is_some() || schema.position(encoder.output).is_none(), || {
            format!("its result would replace {:?}; pass field={:?}", encoder.output, old.name)
        })?;
        let name = if self.field.is_some() { old.name.clone() } else { encoder.output.into() };
        schema.fields[field] = Field::ragged(name, Kind::Tokens, DType::I64, &[None]);
        Ok(Binding::Joint(Box::new(encoder)))
    }
}

impl JointKernel for Encoder {
    fn pad_id(&self) -> Option<(usize, u32)> {
        Some((self.field, self.pad_id?))
    }

    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let value = fields.take(self.field)?;
        let text = match &value {
            Value::Text(text) => text,
            Value::Bytes(bytes) => str::from_utf8(bytes).map_err(|error| {
                Fault::bad_data(format!(
                    "the text is no UTF-8 from byte {} on",
                    error.valid_up_to()
                ))
            })?,
            _ => return Err(Fault::bad_data("it has no text")),
        };
        let mut own = self.loaded.ids(text)?;
        if self.room < u32::MAX as usize {
            cx.meter.count("texts_truncated", (own.len() > self.room).into());
            own.truncate(self.room);
        }
        let parts = self.frame.iter().map(|id| id.as_ref().map_or(&own[..], std::slice::from_ref));
        let output =
            fields.claim(self.field, DType::I64, &[parts.clone().map(<[u32]>::len).sum()])?;
        for (to, &id) in output.as_chunks_mut().0.iter_mut().zip(parts.flatten()) {
            *to = i64::from(id).to_ne_bytes();
        }
        Ok(())
    }
}
