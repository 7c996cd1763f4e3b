"""`Store`, which adds the writes to `StoreReader`, and the functions that open or create one.

Implementations are imported lazily, so that `saedb --help` stays fast.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from saeml.api.docstrings import document_common_parameters
from saeml.api.queries import PathLike, StoreReader, format_arguments
from saeml.api.sandbox import SandboxedStore
from saeml.experiments.explain import explain
from saeml.experiments.steer import steer
from saeml_ingest.inputs.read_options import (
    Assignments,
    DecimalSeparator,
    FileFormat,
    InputSpec,
    ReadOptions,
    RowData,
    TextUnit,
    parse_assignments,
)
from saeml_query.arguments import (
    Average,
    Names,
    Numbers,
    Pool,
    Precision,
    TargetType,
    parse_integers,
    resolve_sae,
    resolve_saes,
)
from saeml_schema.errors import SaedbError, format_list, make_unknown_error, option, require_extra

if TYPE_CHECKING:
    from saeml.explorer.server import Explorer
    from saeml.operations.annotations import AnnotationResult
    from saeml.operations.removal import RemovalResult
    from saeml.operations.verification import VerificationResult
    from saeml.studies.analysis import Analysis
    from saeml_ingest.run.config import IngestSummary
    from saeml_schema.format.manifest import Manifest
    from saeml_schema.maintain.compact import Compaction
    from saeml_schema.maintain.push.protocol import PushResult

StudyName = Literal["scripts", "segments"]
# The parameters of `Store.study` that apply to only one study.
STUDY_OPTIONS = {
    "scripts": ("design", "on", "pool", "threshold", "embeddings"),
    "segments": ("low", "top", "p", "average", "outcomes"),
}


@document_common_parameters
def ingest(
    store: "PathLike | Store",
    *inputs: InputSpec,
    sae: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    revision: str | None = None,
    hook: str | None = None,
    text_column: str | int | None = None,
    turn: Assignments = None,
    text_unit: TextUnit | None = None,
    header: bool | None = None,
    rows: str | None = None,
    read_as: FileFormat | None = None,
    encoding: str = "utf-8",
    column_type: Assignments = None,
    decimal: DecimalSeparator | None = None,
    date_format: str | None = None,
    set: Mapping[str, Any] | None = None,
    source: str | None = None,
    replace: bool = False,
    skip_removed: bool = False,
    max_tokens: int | None = None,
    chat: bool = False,
    thinking: bool = False,
    bos: bool | None = None,
    context: int | None = None,
    device: str | None = None,
    dtype: Precision | None = None,
    lossless: bool = False,
    force: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool | None = None,
) -> "Store":
    """Run texts through a model and SAEs, and store every nonzero activation.

    Repeating a call resumes it, and adds only new rows. If a file has changed other than by
    appending, nothing is written unless you pass `replace` or `source`. Returns the store, whose
    `summary` describes the run.

    Args:
        store: An open store, or a store's directory, which is created if it does not exist.
        *inputs: Files, directories, glob patterns, `hf:DATASET`, lists of texts or rows, data
            frames or datasets.
        sae: A sae-lens `release:id`, a directory, a transcoder set or a loaded SAE; a list of them;
            or a dictionary of them by name. Default: the recommended SAE of `model`.
        model: A Hugging Face model ID, a directory or a loaded model. Default: the SAE's model.
        tokenizer: The tokenizer, if `model` is a loaded model.
        hook: The SAE's hook point: a TransformerLens name or a module path. Default: from the SAE.
        text_column: The column of texts, conversations or token IDs: a name, a one-based index, or
            a nested path such as translation.en. Default: text, sentence, or the only column.
        turn: Build a conversation from columns: one ROLE=COLUMN for each turn, in order, such as
            user=question.
        text_unit: What one text of a plain text file is. Default: file for Markdown and source
            code, otherwise line.
        set: Constant columns to add to every row, such as `{"language": "hr"}`.
        source: The source name to store the input under. With several files, it is a directory
            prefix of each file's name. Default: the file name.
        replace: Update the stored source to match the input, in one commit. Only new texts are
            run, and stored rows that are missing from the input are removed.
        skip_removed: Skip input rows that were removed from the store, instead of failing.
        max_tokens: Stop after about this many tokens from the start of the input. A later run
            with a larger value resumes from there.
        chat: Apply the model's chat template to each text, as a user turn.
        thinking: Enable the chat template's thinking mode, if it has one.
        bos: Whether to prepend a BOS token to each text. Default: as the SAE was trained.
        context: Split texts of more tokens than this into windows. Default: the SAE's training
            context length, or the model's limit for conversations and texts with segments.
        force: Continue even if an SAE's reconstruction is worse than predicting zeros.
        workers: Number of model processes. Default: one, or one per GPU for a long run.
        scheduler: Address of the Dask scheduler to run on.

    Example:
        >>> store = saeml.ingest("new.saedb", ["Good day.", "Dobar dan."], sae="my-sae")
        >>> store.ingest(["Good night."], sae="my-sae").summary.sentences
        1
    """
    from saeml_ingest.run.config import EncoderConfig
    from saeml_ingest.run.pipeline import IngestRequest, run_ingest

    if isinstance(sae, Mapping):
        sae = list(sae.items())
    config = EncoderConfig(
        list(sae) if isinstance(sae, list | tuple) else [] if sae is None else [sae],
        model=model,
        tokenizer=tokenizer,
        revision=revision,
        hook=hook,
        chat=chat,
        thinking=thinking,
        bos=bos,
        context=context,
        device=device,
        dtype=dtype,
        lossless=lossless,
        force=force,
    )
    options = ReadOptions(
        encoding,
        header,
        text_column,
        rows,
        read_as,
        column_types=dict(parse_assignments("column_type", column_type)),
        decimal=decimal,
        date_format=date_format,
        text_unit=text_unit,
        turns=parse_assignments("turn", turn),
    )
    request = IngestRequest(inputs, options, set or {}, source, replace, skip_removed, max_tokens)
    root = Path(store.path if isinstance(store, Store) else store).expanduser()
    summary = run_ingest(root, request, config, workers, scheduler, progress)
    store = store.refresh() if isinstance(store, Store) else Store(root)
    store.summary = summary
    return store


class Store(StoreReader):
    """An open store: a snapshot of the commit at which it was opened, plus your own writes.

    Call `refresh` to see the writes of other processes.
    """

    summary: "IngestSummary | None" = None  # set by the last `ingest` into this object

    # Bound as methods, these functions receive the store as their first argument.
    ingest = ingest
    explain = explain
    steer = steer

    @document_common_parameters
    def append(
        self,
        sentences: RowData,
        activations: Any,
        *,
        sae: str,
        layer: int | None = None,
        model: str = "unknown",
        hook: str = "unknown",
        tokens: Iterable[Sequence[Any]] | None = None,
        source: str = "python",
        lossless: bool = False,
    ) -> int:
        """Store precomputed activations, and return the number of sentences stored or updated.

        Every row is stored, however the rows are batched into calls. If `source` already has an
        identical row without activations of `sae`, they are added to that sentence.

        Args:
            sentences: Texts, rows with a `text` and other columns, or a data frame.
            activations: NumPy, SciPy or torch values: a `[tokens, width]` or `[1, tokens, width]`
                array for each sentence, one `[sentences, tokens, width]` array, or, with `tokens`,
                one `[tokens, width]` matrix for all the sentences.
            sae: The SAE name to store the activations under.
            layer: The SAE's layer.
            model: The model's name. SAEs of the same model share their tokens.
            hook: The SAE's hook point.
            tokens: A list of tokens for each sentence. A token is a string, or a dictionary with
                any of `token`, `token_id`, `start`, `stop` and `special`.
            source: The value of the `source` column. Lines are numbered per source.

        Example:
            >>> values = [[0, 1.5, 0], [2.0, 0, 0]]
            >>> store.append(["Good day"], [values], tokens=[["Good", " day"]], sae="mine")
            1
        """
        from saeml_ingest.importers.arrays import append_activations

        root = self.local_path
        sentence_count = append_activations(
            root, sentences, activations, tokens, source, sae, model, layer, hook, lossless
        )
        self.refresh()
        return sentence_count

    def import_delphi(self, path: PathLike, *, model: str | None = None) -> "Store":
        """Import a Delphi activation cache, with one SAE for each cached module.

        Args:
            path: The cache directory, or one of its parents.
            model: The model whose tokenizer decodes the cached tokens. Default: from the cache.

        Example:
            >>> store.import_delphi("results/latents", model="llama")
            <saeml.Store ...>
        """
        from saeml_ingest.importers.delphi import import_delphi

        import_delphi(self.local_path, Path(path).expanduser(), model)
        return self.refresh()

    @document_common_parameters
    def lens(
        self,
        *,
        sae: Names = None,
        layer: Numbers = None,
        model: PathLike | None = None,
        sae_from: Any = None,
        device: str | None = None,
        force: bool = False,
        progress: bool | None = None,
    ) -> list[str]:
        """Store each feature's logit lens and its nearest neighbours by decoder cosine similarity.

        The promoted and suppressed tokens go to the table `feature_logits`, and the neighbours to
        `feature_neighbours`, so reading them needs no weights. No transformer layer is loaded.
        Returns the names of the SAEs that this call processed.

        Args:
            model: The model's directory or Hugging Face ID, if it has moved since the ingest.
            force: Recompute the tables of SAEs that already have them.

        Example:
            >>> store.lens()
            ['my-sae']
            >>> len(store.sql("FROM feature_logits WHERE feature = 5"))
            20
        """
        manifest = self.refresh().snapshot.manifest
        saes = resolve_saes(manifest, sae, layer)
        if sae_from is not None and len(saes) > 1:
            names = format_list(entry.name for entry in saes)
            raise SaedbError(
                f"{option('sae_from')} is for one SAE. Set {option('sae')} to one of: {names}."
            )
        if model is not None and len(models := {entry.model for entry in saes}) > 1:
            names = format_list(sorted(models))
            raise SaedbError(f"The SAEs belong to several models: {names}. Set {option('sae')}.")
        processed_saes = {} if force else manifest.tables.get("feature_neighbours", {})
        if saes := [entry for entry in saes if entry.name not in processed_saes]:
            require_extra("ingest", "torch", "transformers", "sae_lens")
            from saeml_ingest.sae.lens import write_lens_tables

            location = None if model is None else os.fspath(model)
            write_lens_tables(self.local_path, manifest, saes, location, sae_from, device, progress)
            self.refresh()
        return [entry.name for entry in saes]

    @document_common_parameters
    def label(
        self,
        feature: int,
        text: str | None,
        *,
        sae: str | None = None,
        layer: int | None = None,
        source: str = "user",
    ) -> str | None:
        """Set or clear one feature's label, which queries then show beside the feature.

        Returns the previous label from `source`, or None if there was none.

        Args:
            text: The label. None or an empty string clears it.
            source: The label's author. A feature has at most one label per source.

        Example:
            >>> previous_label = store.label(5, "the end of a clause")
            >>> store.features(feature=5).rows()[0]["label"]
            'the end of a clause'
        """
        from saeml.operations.feature_edits import set_label

        previous_label = set_label(self.local_path, feature, text, sae, layer, source)
        self.refresh()
        return previous_label

    @document_common_parameters
    def save_set(
        self,
        name: str,
        features: Numbers,
        *,
        sae: str | None = None,
        layer: int | None = None,
        overwrite: bool = False,
    ) -> int:
        """Save features as a named set, for `only` and `without`, and return the set's size.

        To save the features that a query returned, call its result's `save_set`.

        Args:
            name: The set's name. An unedited set that this method saved for the SAE is replaced.
            features: Feature indices.
            overwrite: Replace any other set of that name.

        Example:
            >>> store.save_set("mine", [3, 5, 8])
            3
            >>> len(store.features(only="mine"))
            3
        """
        sae_name = resolve_sae(self.snapshot.manifest, sae, layer).name
        origin = f"store.save_set({name!r}, ...)"
        return self._save_set(
            name, {sae_name: parse_integers("feature", features)}, origin, overwrite
        )

    @document_common_parameters
    def edit_set(
        self,
        name: str,
        *,
        add: Numbers = None,
        drop: Numbers = None,
        sae: str | None = None,
        layer: int | None = None,
    ) -> None:
        """Add features to a set or drop features from it, keeping its other members.

        Args:
            name: The set's name. A missing set is created, and an emptied set is deleted.
            add: Indices of the features to add.
            drop: Indices of the features to drop.

        Example:
            >>> store.edit_set("mine", add=[3, 5])
            >>> store.edit_set("mine", drop=3)
            >>> [row["feature"] for row in store.sets("mine")]
            [5]
        """
        from saeml.operations.feature_edits import edit_feature_set

        edit_feature_set(self.local_path, name, add, drop, sae, layer)
        self.refresh()

    @document_common_parameters
    def annotate(
        self,
        file: InputSpec,
        on: str | Sequence[str],
        *,
        add_segments: bool = False,
        clear: bool = False,
        encoding: str = "utf-8",
        header: bool | None = None,
        rows: str | None = None,
        read_as: FileFormat | None = None,
        column_type: Assignments = None,
        decimal: DecimalSeparator | None = None,
        date_format: str | None = None,
    ) -> "AnnotationResult":
        """Add or update sentences' columns and segments, in one commit and without a model.

        A row's values outside `on` are written to all the sentences that it matches. Returns the
        numbers of `matched` and `changed` sentences, and of `unmatched_rows`.

        Args:
            file: A file, a list of rows or a data frame.
            on: Join key: the column that matches rows to sentences.
            add_segments: Add the input's segments to the stored ones instead of replacing them.
            clear: Treat an empty value as erasing the stored value, as a marker such as n/a always
                does. By default it is ignored.

        Example:
            >>> store.annotate([{"sentence": 0, "topic": "work"}], on="sentence").changed
            1
        """
        from saeml.operations.annotations import annotate_sentences

        types = dict(parse_assignments("column_type", column_type))
        options = ReadOptions(encoding, header, None, rows, read_as, types, decimal, date_format)
        result = annotate_sentences(self.local_path, file, on, add_segments, clear, options)
        self.refresh()
        return result

    @document_common_parameters
    def import_labels(
        self,
        path: InputSpec,
        *,
        sae: str | None = None,
        layer: int | None = None,
        source: str | None = None,
        label_column: str | None = None,
        encoding: str = "utf-8",
        header: bool | None = None,
        rows: str | None = None,
        read_as: FileFormat | None = None,
        decimal: DecimalSeparator | None = None,
    ) -> int:
        """Import feature labels from a table or a Neuronpedia export, and return the label count.

        Importing a file again replaces its previous labels, including those of deleted rows.

        Args:
            path: A file, list or data frame with the columns `feature` and `label`; or a
                Neuronpedia export, as a file or a directory.
            sae: The SAE that the labels describe, if the file does not specify it.
            source: The source name to store the labels under. Default: the file name.
            label_column: The column of labels. Default: label, description or explanation.

        Example:
            >>> store.import_labels([{"feature": 5, "label": "greetings"}])
            1
        """
        from saeml.operations.label_import import import_labels

        options = ReadOptions(encoding, header, label_column, rows, read_as, decimal=decimal)
        label_count = import_labels(self.local_path, path, sae, layer, source, options)
        self.refresh()
        return label_count

    def remove(
        self,
        *,
        where: str | None = None,
        sae: str | None = None,
        column: str | None = None,
        segment: str | None = None,
        labels: str | None = None,
        set: str | None = None,
        yes: "bool | Callable[[RemovalResult], bool]" = True,
    ) -> "RemovalResult":
        """Permanently remove sentences, an SAE, a column, a segment, labels or a feature set.

        Pass exactly one target. The removal is one commit, and other sentences keep their IDs. On
        return, no file of the store contains the removed data, and the result's `counts` has the
        number of removed items by type. A target that matches nothing is an error.

        Args:
            where: Remove the sentences that satisfy this SQL condition, with their tokens,
                activations and outcomes.
            sae: Remove this SAE, with its activations, labels, feature sets and logit lens.
            column: Remove this sentence column.
            segment: Remove every span of this name. The text is kept.
            labels: Remove the labels that have this source name.
            set: Remove this feature set.
            yes: False for a dry run, whose result describes what would be removed. A callback
                receives that result and returns whether to proceed.

        Example:
            >>> store.remove(where="sentence < 2", yes=False).counts
            {'sentences': 2}
            >>> store.remove(where="sentence < 2").done
            True
        """
        from saeml.operations.removal import remove_from_store

        removal = remove_from_store(self.local_path, where, sae, column, segment, labels, set, yes)
        self.refresh()
        return removal

    @document_common_parameters
    def verify(
        self,
        *,
        repair: bool = False,
        recompute: int = 0,
        model: str | None = None,
        sae: str | Sequence[str] = (),
        device: str | None = None,
    ) -> "VerificationResult":
        """Check every file, and raise `DamagedStoreError` if one is corrupt and was not repaired.

        Indexes and summaries are also compared with the activations that they are derived from.

        Args:
            repair: Rebuild corrupt indexes, statistics, summaries and the catalog.
            recompute: Run this many sentences through the model again, and compare activations.
            model: The model's location, if it has moved since the ingest.
            sae: An SAE's location as NAME=SAE, if it has moved since the ingest.

        Example:
            >>> store.verify().repaired
            []
        """
        from saeml.operations.verification import verify_store

        try:
            return verify_store(Path(self.path), repair, recompute, model, sae, device)
        finally:
            self.refresh()

    @document_common_parameters
    def pack(
        self,
        file: PathLike,
        *,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        drop_column: Names = None,
        model_labels: bool = False,
        force: bool = False,
    ) -> Path:
        """Write the store, or a subset of it, as one zip file for `pull`, and return its path.

        Args:
            file: The zip file to write. An earlier pack of this store is replaced.
            drop_column: Columns to leave out of the pack, with everything derived from them.
            model_labels: Include models' labels in a pack of only some sentences, although they
                may quote the others.
            force: Also replace a pack of another store.

        Example:
            >>> store.pack("cyrillic.zip", where="script = 'Cyrl'").name
            'cyrillic.zip'
        """
        from saeml.operations.export import pack_store

        path = Path(file).expanduser()
        return self.read_snapshot(
            lambda snapshot: pack_store(
                snapshot,
                path,
                where,
                sae,
                layer,
                drop_column=drop_column,
                model_labels=model_labels,
                force=force,
            )
        )

    @document_common_parameters
    def push(
        self,
        url: PathLike,
        *,
        public: bool = False,
        drop_column: Names = None,
        progress: bool | None = None,
        say: Callable[[str], object] = print,
    ) -> "PushResult":
        """Mirror the store's latest commit to a destination where others can read it in place.

        Only new files are sent, and readers see the previous state until all have arrived. Files
        that the store no longer has are then deleted. An interrupted push resumes. The result has
        `files_sent`, `bytes_sent`, `files_deleted`, and `squashed` for the Hub's history.

        Args:
            url: `hf://datasets/NAME/REPOSITORY`, `s3://BUCKET/PREFIX` or a directory. It must be
                empty, or hold an earlier state of this store.
            public: Let everyone read the Hub repository. Default: it is private.
            drop_column: Columns to leave out of the mirror, with everything derived from them.
            say: Callback that receives the list of columns and tables, before any is sent.

        Example:
            >>> store.push("mirror.saedb").files_deleted
            Pushing to mirror.saedb: ...
            0
        """
        from saeml.operations.push import push_to_url

        return push_to_url(
            self.local_path,
            os.fspath(url),
            public=public,
            drop_column=drop_column,
            progress=progress,
            say=say,
        )

    @document_common_parameters
    def export(
        self,
        file: PathLike,
        *,
        table: str | None = None,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        force: bool = False,
    ) -> Path:
        """Export the store's SQL tables as DuckDB or Parquet files, and return the output path.

        Args:
            file: NAME.duckdb for a database, NAME.parquet for one table, or a directory for one
                Parquet file per table.
            table: Export only this table. Default: all, or activations for NAME.parquet.
            force: Overwrite the file if it exists.

        Example:
            >>> store.export("sentences.parquet", table="sentences").name
            'sentences.parquet'
        """
        from saeml.operations.export import export_tables

        path = Path(file).expanduser()
        return self.read_snapshot(
            lambda snapshot: export_tables(snapshot, path, table, where, sae, layer, force)
        )

    def merge(self, *others: "PathLike | StoreReader") -> Self:
        """Merge other stores into this one in one commit, deduplicating shared sentences.

        Nothing is merged if a shared sentence's activations differ by more than rounding error.

        Args:
            *others: Open stores, or their directories or URLs.

        Example:
            >>> merged = saeml.create("all.saedb").merge(store, "study.saedb")
            >>> len(merged.sql("FROM sentences")) == len(store.sql("FROM sentences"))
            True
        """
        from saeml_schema.maintain.merge import merge_stores

        paths = [other.path if isinstance(other, StoreReader) else other for other in others]
        merge_stores(self.local_path, [os.fspath(path) for path in paths])
        return self.refresh()

    def compact(self) -> "Compaction":
        """Merge small files and delete unreferenced ones. Query results do not change.

        Example:
            >>> result = store.compact()
            >>> result.files_after <= result.files_before
            True
        """
        from saeml_schema.maintain.compact import compact_store

        result = compact_store(self.local_path)
        self.refresh()
        return result

    def explore(
        self,
        *,
        port: int = 0,
        browser: bool = True,
        read_only: bool = False,
        time_limit: float = 300,
        memory_limit: float = 4,
        say: Callable[[str], object] = print,
    ) -> "Explorer":
        """Serve a web interface to the store, at a secret URL that is required for access.

        The server listens on 127.0.0.1, and runs in the background until Python exits. The result
        has the URL as `address`, and the methods `wait` and `stop`.

        Args:
            port: The port to listen on; 0 for any free port.
            browser: Open the page in this machine's browser.
            read_only: Disable editing of labels and sets.
            time_limit: Timeout of each query, in seconds.
            memory_limit: Memory limit of each query, in gigabytes.
            say: Callback that receives the message with the URL.

        Example:
            >>> explorer = store.explore(browser=False)
            Exploring ... at http://127.0.0.1:...
            >>> explorer.stop()
        """
        from saeml.explorer.server import Explorer
        from saeml.explorer.worker_pool import QueryLimits

        explorer = Explorer(str(self.path), port, read_only, QueryLimits(time_limit, memory_limit))
        say(f"Exploring {self.path} at {explorer.address}")
        if browser:
            explorer.open_browser()
        return explorer

    def confined(self) -> SandboxedStore:
        """Return a sandboxed view of the store, for untrusted SQL and conditions.

        It accepts only a single SELECT on the store's tables, which cannot write, read other files
        or use the network. To limit time and memory as well, run it in a separate process.

        Example:
            >>> store.confined().sql("SELECT count(*) FROM sentences").fetchall()
            [(30,)]
        """
        return SandboxedStore(self.path)

    @document_common_parameters
    def analyze(
        self,
        target: str,
        *,
        target_type: TargetType | None = None,
        covariate: Names = None,
        cluster: Names = None,
        out: PathLike | None = None,
        overwrite: bool = False,
        save: bool = True,
        url: str | None = None,
        explainer: str | None = None,
        key_variable: str | None = None,
        fdr: float = 0.05,
        seed: int = 0,
        segment: Names = None,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
    ) -> "Analysis":
        """Find the features that go with a label or score, confirm them, and write a report.

        Features are discovered on one half of the sentences and confirmed on the other, with `diff`
        for classes and `correlate` for numbers. This writes report.html and findings.csv, and saves
        the confirmed features as the set TARGET-findings, unless the store is read-only.

        Args:
            target: The column of labels or scores. Sentences where it is NULL are excluded.
            out: Output directory. Default: TARGET-analysis.
            overwrite: Also replace files or a set that were edited, or that analyze did not write.
            save: Write the files, the set and any labels. Otherwise, only return the result.
            url: Label the confirmed features with the OpenAI-compatible server at this base URL,
                which receives excerpts of the texts.
            explainer: The model's name on that server.
            key_variable: Environment variable that contains the server's API key, as for explain.
            fdr: False discovery rate (Benjamini-Hochberg) of the confirmation.
            seed: Random seed of the split into halves.

        Example:
            >>> analysis = store.analyze("language")
            >>> analysis.report_path.name, analysis.findings.columns[2:5]
            ('report.html', ['group', 'feature', 'effect'])
        """
        from saeml.studies.analysis import Explainer, OutputDirectory, run_analysis
        from saeml_query.measures.analysis.confirmation import confirm_features

        if bool(url) != bool(explainer):
            raise SaedbError(f"Pass {option('url')} and {option('explainer')} together.")
        design: dict[str, Any] = {"target_type": target_type, "fdr": fdr, "seed": seed}
        design |= {"covariate": covariate, "cluster": cluster}
        filters: dict[str, Any] = {"segment": segment, "where": where, "sae": sae, "layer": layer}
        filters |= {"only": only, "without": without}
        defaults = {"target": None} | (Store.analyze.__kwdefaults__ or {})
        arguments = format_arguments({"target": target} | design | filters, defaults)
        return run_analysis(
            self,
            partial(self._select, **filters),
            partial(confirm_features, column=target, **design),
            output=OutputDirectory(out, target, overwrite=overwrite) if save else None,
            explainer=Explainer(url, explainer, key_variable) if url and explainer else None,
            origin=f"store.analyze({arguments})",
            overwrite=overwrite,
        )

    @document_common_parameters
    def study(
        self,
        name: StudyName,
        out: PathLike,
        *,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        design: PathLike | None = None,
        on: Names = None,
        pool: Pool = "last",
        threshold: float = 0.1,
        embeddings: str | None = None,
        low: str | Sequence[str] = (),
        top: int = 500,
        p: float = 0.8,
        average: Average = "firing",
        outcomes: str | None = None,
    ) -> Path:
        """Write a study's report, and return the path of its HTML page. No model is needed.

        The study `scripts` tests whether a sentence has the same features in two writing systems,
        and takes the parameters from `design` to `embeddings`. The study `segments` finds task (TF)
        and heading (HF) features, and takes the parameters from `low` to `outcomes`.

        Args:
            name: The study to run.
            out: Output directory for report.html, the tables and the figures.
            design: A TOML file that defines the comparisons. Default: the comparisons of Karne.
            on: Join key: the column that pairs sentences. Default: item.
            embeddings: Also check the sentences with this sentence-embedding model.
            low: The low-performing languages, such as ar,hi,bn.
            top: Consider this many of each language's most frequently active features; 0 for all.
            outcomes: Use only the saved outcomes that satisfy this SQL condition, such as source
                LIKE 'arc%' for one benchmark. Several benchmarks are pooled only if the condition
                selects them; true selects all.

        Example:
            >>> store.study("scripts", "report", pool="any").name
            'report.html'
        """
        arguments, defaults = dict(locals()), Store.study.__kwdefaults__ or {}
        if name not in STUDY_OPTIONS:
            raise make_unknown_error("study", name, STUDY_OPTIONS)
        for study in STUDY_OPTIONS.keys() - {name}:
            for parameter in STUDY_OPTIONS[study]:
                if arguments[parameter] != defaults[parameter]:
                    raise SaedbError(f"{option(parameter)} is for the study {study}, not {name}.")
        if name == "scripts":
            from saeml.studies import scripts

            write_report = partial(
                scripts.write_report,
                design=design,
                on=on,
                pool=pool,
                threshold=threshold,
                embeddings=embeddings,
            )
        else:
            from saeml.studies import segments

            write_report = partial(
                segments.write_report, low=low, top=top, p=p, average=average, outcomes=outcomes
            )
        return write_report(self, Path(out).expanduser(), where=where, sae=sae, layer=layer)


def open(path: PathLike, *, scheduler: str | None = None) -> Store:
    """Open a store. This reads only metadata, and takes no lock.

    Args:
        path: The store's directory, or its `https://`, `hf://` or `s3://` URL.
        scheduler: Address of a Dask scheduler, whose workers then run the queries' scans. They read
            the store themselves, at the same path or URL.

    Example:
        >>> saeml.open("study.saedb")
        <saeml.Store ...>
    """
    return Store(path, scheduler=scheduler)


def create(path: PathLike) -> Store:
    """Open a store, creating an empty one if it does not exist.

    Args:
        path: The store's directory.

    Example:
        >>> len(saeml.create("empty.saedb").sql("FROM sentences"))
        0
    """
    from saeml_schema.write.writer import open_writer

    with open_writer(Path(path).expanduser(), create=True):
        return Store(path)


@document_common_parameters
def pull(
    source: PathLike,
    store: PathLike,
    *,
    sae: Names = None,
    layer: Numbers = None,
    progress: bool | None = None,
) -> Store:
    """Copy a pack or another store into a new or existing store.

    Args:
        source: The path or URL of a pack, or of a store's directory.
        store: The destination directory. An existing store keeps its contents.

    Example:
        >>> copy = saeml.pull(store.pack("study.zip"), "copy.saedb")
        >>> len(copy.sql("FROM sentences")) == len(store.sql("FROM sentences"))
        True
    """
    from saeml_schema.maintain.pull import pull_store

    def select_saes(manifest: "Manifest") -> list[str]:
        return [entry.name for entry in resolve_saes(manifest, sae, layer)]

    pull_store(os.fspath(source), Path(store).expanduser(), select_saes, progress)
    return Store(store)
