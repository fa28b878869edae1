//! The fused kernel of consecutive volume ops.

use std::any::Any;

use feedline_core::{COLLATE, CostFeatures, READ};
use feedline_op_kit::prelude::*;

use crate::affine::AffineTracker;
use crate::lazy::{GridTransform, Volume};

/// What one op does to the volumes of a sample.
pub trait Action: Send + Sync + 'static {
    /// `volumes` are the fields that the op was bound to, in that order.
    fn apply(&self, volumes: &mut [Volume], context: ActionContext<'_>) -> Result<(), Fault>;

    /// Adds the cost features that follow from its random parameters.
    fn estimate(&self, _rng: Rng, _features: &mut CostFeatures) {}

    /// Whether it reads every voxel, so that no later crop can be pushed down to the file.
    fn reads_all(&self) -> bool {
        false
    }

    /// Its notes for `explain()`, given whether the volumes may still be unread.
    fn explain(&self, _unread: bool) -> Vec<String> {
        Vec::new()
    }
}

/// What an action is given besides its volumes.
pub struct ActionContext<'a> {
    pub rng: Rng,
    pub timer: usize,
    pub cx: &'a mut Context,
    /// The sample's other fields.
    pub fields: &'a mut dyn Fields,
}

struct Target {
    field: usize,
    name: Name,
    channels_last: bool,
}

struct Link {
    name: &'static str,
    position: OpPosition,
    targets: Vec<Target>,
    action: Box<dyn Action>,
    affine: Option<AffineTracker>,
}

pub struct Chain(Vec<Link>);

impl Chain {
    /// Binds `action` to `fields`, as `schema` describes them before it.
    pub fn bind(
        op: &dyn Op,
        position: OpPosition,
        schema: &Schema,
        fields: &[usize],
        action: impl Action,
    ) -> Binding {
        let target = |&field: &usize| {
            let described = &schema.fields[field];
            Target { field, name: described.name.clone(), channels_last: described.channels_last }
        };
        let targets = fields.iter().map(target).collect();
        let action = Box::new(action);
        let affine = AffineTracker::find(schema, fields);
        let link = Link { name: op.name(), position, targets, action, affine };
        Binding::Joint(Box::new(Self(vec![link])))
    }
}

impl Link {
    /// Applies the action to its volumes, which come from `pending` or else from `fields`.
    fn run(
        &self,
        pending: &mut Vec<Volume>,
        fields: &mut dyn Fields,
        cx: &mut Context,
    ) -> Result<(), Fault> {
        for Target { field, name, channels_last } in &self.targets {
            let mut volume = match pending.iter().position(|volume| volume.field == *field) {
                Some(at) => pending.remove(at),
                None => Volume::new(*field, name.clone(), fields.take(*field)?, *channels_last)?,
            };
            volume.transform = GridTransform::NONE;
            pending.push(volume);
        }
        let first = pending.len() - self.targets.len();
        cx.enter(self.position.timer);
        let rng = cx.rng(self.position);
        let context = ActionContext { rng, timer: self.position.timer, cx, fields };
        self.action.apply(&mut pending[first..], context)?;
        if let Some(affine) = &self.affine {
            affine.update(&pending[first..], fields)?;
        }
        cx.lap(self.position.timer);
        Ok(())
    }
}

impl JointKernel for Chain {
    fn run(&self, fields: &mut dyn Fields, cx: &mut Context) -> Result<(), Fault> {
        let mut pending = Vec::new();
        for link in &self.0 {
            link.run(&mut pending, fields, cx).map_err(|fault| fault.in_op(link.name))?;
        }
        // Read everything before claiming batch memory, so that slow storage delays no batch.
        cx.enter(READ);
        pending.iter_mut().try_for_each(|volume| volume.fetch(cx))?;
        cx.lap(READ);
        cx.enter(COLLATE);
        pending.iter().try_for_each(|volume| {
            volume.write(fields.claim(volume.field, volume.changes.output, &volume.shape())?, cx)
        })
    }

    fn absorb(&mut self, mut next: Box<dyn JointKernel>) -> Option<Box<dyn JointKernel>> {
        match (&mut *next as &mut dyn Any).downcast_mut::<Chain>() {
            Some(chain) => self.0.append(&mut chain.0),
            None => return Some(next),
        }
        None
    }

    fn explain(&self) -> Vec<String> {
        let unread = self.0.iter().take_while(|link| !link.action.reads_all()).count();
        let notes =
            self.0.iter().enumerate().flat_map(|(at, link)| link.action.explain(at < unread));
        notes.chain(["crops, flips, casts and intensity: one final pass".into()]).collect()
    }

    fn estimate(&self, cx: &Context, features: &mut CostFeatures) {
        self.0.iter().for_each(|link| link.action.estimate(cx.rng(link.position), features));
    }
}
