from ggufkit.table.model import ReadCurve as ReadCurve  # noqa  # MOVED
from ggufkit.table.model import open_table_files as open_table_files  # MOVED
from ggufkit.table.model import files_of as files_of  # MOVED
from ggufkit.table.model import typical_curve as typical_curve  # MOVED
from ggufkit.table.model import headers_of as headers_of  # MOVED
from ggufkit.table.model import is_paged as is_paged  # MOVED
from ggufkit.table.model import RecordedDigest as RecordedDigest  # MOVED
from ggufkit.table.model import recorded_digests as recorded_digests  # MOVED
from ggufkit.table.model import stored_curve as stored_curve  # MOVED

from ggufkit.table.model import table_of as table_of  # MOVED
