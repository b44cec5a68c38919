"""Columns of vectors that are dictionaries, kept so while timelines are cut and joined."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def is_shared(kind: pa.DataType) -> bool:
    """Whether a column of this type holds each row's vector as a code."""
    return bool(pa.types.is_dictionary(kind) and pa.types.is_fixed_size_list(kind.value_type))


def joined_vectors(chunks: list[pa.Array]) -> pa.DictionaryArray:
    """Returns the chunks, shared or not, as one column whose dictionary has only what they use."""
    codes, values, count = [], [], 0
    for chunk in chunks:
        if is_shared(chunk.type):
            used = pc.dictionary_encode(chunk.indices)
            own, vectors = used.indices, chunk.dictionary.take(used.dictionary)
        else:
            own, vectors = pa.array(np.arange(len(chunk), dtype=np.int32)), chunk
        codes.append(pc.add(own, pa.scalar(count, pa.int32())))
        values.append(vectors)
        count += len(vectors)
    vectors = pa.concat_arrays([part.cast(values[0].type) for part in values])
    return pa.DictionaryArray.from_arrays(pa.concat_arrays(codes), vectors, safe=False)


def trimmed(table: pa.Table) -> pa.Table:
    """Returns the table without the shared vectors that none of its rows has."""
    for place, field in enumerate(table.schema):
        if is_shared(field.type) and len(table):
            table = table.set_column(place, field.name, joined_vectors(table[place].chunks))
    return table


def unshared_size(units: pa.Table) -> int:
    """Returns the bytes of these units in a block, which stores a vector for each of them."""
    shared = [column for column in units.columns if is_shared(column.type)]
    added = (4 * len(units) * column.type.value_type.list_size - column.nbytes for column in shared)
    return int(units.nbytes + sum(added))
