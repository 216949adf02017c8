"""What the built-in task does beyond text where its examples have images or audio."""

from collections.abc import Sequence

from launcher.data.encode import Encoder
from launcher.data.examples import Example
from launcher.data.media.collating import MediaCollator
from launcher.data.media.files import content_of, stamp_of
from launcher.data.media.items import NOUNS, Media, Unreadable
from launcher.data.media.read_ahead import AHEAD, ReadAhead
from launcher.errors import StepFailed
from launcher.models.config import find_config
from launcher.models.loading.load import empty_model
from launcher.models.tokenizer import load_tokenizer
from launcher.plan.schema import Plan


def _check_unchanged(media: Media) -> None:
    place = media.place
    try:
        if place and not place.part and stamp_of(place.file) != place.stamp:
            content_of(media)
    except Unreadable as error:
        raise StepFailed(f"the {NOUNS[media.kind]} {place and place.file} {error.args[0]}.", "Put it back.") from None


class MediaBatches:
    """A step's micro-batches are collated together, and their pixels would not all fit in RAM.

    So each only has its files `expect`ed then, and the `collator` makes it whole just before its pass.
    """

    def __init__(self, plan: Plan) -> None:
        model = plan.spec.model
        config, _ = find_config(model.name or "", model.revision, model.trust_remote_code)
        self.encoder = Encoder(load_tokenizer(model), plan.spec)
        assert self.encoder.processing
        self.processing, empty = self.encoder.processing, empty_model(config, model.trust_remote_code, whole=True)
        in_lockstep = plan.mesh.calls_towers_in_lockstep(model.train_towers)
        self.collator = MediaCollator(self.processing, empty, plan.packing, in_lockstep)
        self.ahead = ReadAhead(self.processing.run, AHEAD[plan.device_type])
        self.collator.process = self.ahead.take
        self.idle_tokens = sum(len(each.ids) for each in self.collator.idle([]))

    def expect(self, examples: Sequence[Example]) -> None:
        if media := self.collator.media_of([sequence for example in examples for sequence in example.sequences]):
            self.ahead.expect(media)

    def check(self, examples: Sequence[Example]) -> None:
        """Before any pass of the step, so that a changed file stops all ranks alike, and the run is saved."""
        for media in {media for example in examples for sequence in example.sequences for media in sequence.media}:
            _check_unchanged(media)
