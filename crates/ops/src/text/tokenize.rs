//! The Tokenize op.

use std::sync::Arc;

use feedline_core::{
    Binding, Context, DType, Error, Fault, Field, Fields, JointKernel, Kind, Place, Result, Schema,
    Value,
};

use super::loading::{Loaded, load};
use crate::define::{Behaviour, define_op, ensure};
use crate::fields::find_field;

define_op! {
    /// Turns a string, or bytes in UTF-8, into the int64 ids that Hugging Face's tokenizers gives.
    ///
    /// The file's own padding and truncation are not used. Bytes that are no UTF-8 are a bad sample.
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
        /// The field to change in place. By default `text` or the only string, which becomes `input_ids`.
        field: Option<String> = None,
    }
}

struct Encoder {
    loaded: Arc<Loaded>,
    field: usize,
    /// The ids around the text's, which `None` stands for.
    frame: Vec<Option<u32>>,
    /// The most tokens of the text itself.
    room: usize,
}

impl Tokenize {
    fn encoder(&self, field: usize) -> Result<Encoder> {
        let loaded = load(&self.tokenizer)?;
        let id_of = |token: &str| {
            let missing = || Error::Argument(format!("the tokenizer has no token {token:?}"));
            loaded.tokenizer.token_to_id(token).ok_or_else(missing)
        };
        let eos = self.eos.as_deref().map(id_of).transpose()?;
        let mut frame = if self.add_special_tokens { loaded.frame.clone() } else { vec![None] };
        frame.extend(eos.map(Some));
        let added = frame.iter().flatten().count();
        let most = self.max_length.map_or(usize::MAX, |most| most as usize);
        ensure(most > added, || {
            format!("max_length must be above the {added} special tokens, not {most}")
        })?;
        Ok(Encoder { loaded, field, frame, room: most - added })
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
        let field = find_field(schema, self.field.as_deref(), &["text", "txt"], |field| {
            field.kind == Kind::Text
        })?;
        let old = &schema.fields[field];
        ensure(matches!(old.kind, Kind::Text | Kind::Bytes | Kind::Unknown), || {
            format!("it needs a string, but {:?} is {}", old.name, old.type_name())
        })?;
        ensure(self.field.is_some() || schema.position("input_ids").is_none(), || {
            format!("its result would replace \"input_ids\"; pass field={:?}", old.name)
        })?;
        let name = if self.field.is_some() { old.name.clone() } else { "input_ids".into() };
        schema.fields[field] = Field::ragged(name, Kind::Tokens, DType::I64, &[None]);
        Ok(Binding::Joint(Box::new(self.encoder(field)?)))
    }
}

impl JointKernel for Encoder {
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
        let mut own = self.loaded.ids(text).map_err(|error| Fault::bad_data(error.to_string()))?;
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
