# MOVED
from stabgap.methods.base import FirstTask as FirstTask
from stabgap.methods.base import Method as Method
from stabgap.methods.base import Setting as Setting
from stabgap.methods.base import supports as supports
